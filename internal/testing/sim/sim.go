// Package sim is a transport for tests. From a seed it delays
// frames, runs out of room, keeps frames back, delivers them in pieces,
// and reads in-place payloads late, as an RDMA device does. Its time is the count of calls,
// so one goroutine's run replays exactly.
package sim

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Config shapes a pair of links. Zero sizes take defaults.
type Config struct {
	Seed     uint64
	MaxDelay int // It is the longest delay of a frame, in polls by the receiver.
	Room     int // It is how many frames may be in flight in each direction.
	MaxEager int
	MaxData  int

	// Socket buffers frames until Push, and delivers Data frames in
	// pieces, as over TCP.
	Socket bool
}

// Link is one end of a simulated path. The two ends may be used at once.
type Link struct {
	// OnPost, if set, sees each frame that Post takes.
	OnPost func(h wire.Header, payload []byte)

	*path
	peer *Link

	inbox      []*frame // The frames on their way to this end, in the order of posting.
	kept       []*frame // The frames of this end that are Buffered or InPlace, and have not left.
	seq        uint32
	clock      int
	closed     bool
	wakeReader *os.File // It is readable when this end should wake. It is nil without AddBell.
	wakeWriter *os.File
	armed      bool
	wantsRoom  bool // The last Arm also asked for room to send.
	woken      bool
}

type path struct {
	Config
	mu  sync.Mutex
	rng *rand.Rand
}

type frame struct {
	header  wire.Header
	payload []byte
	kept    bool // The frame has not left its sender.
	inPlace bool
	rest    bool // The start of the frame has been delivered.
	due     int
}

// Pair returns the two ends of a new path.
func Pair(c Config) (a, b *Link) {
	c.Room = cmp.Or(c.Room, 64)
	c.MaxEager = cmp.Or(c.MaxEager, wire.MaxEager)
	c.MaxData = cmp.Or(c.MaxData, 64<<10)
	p := &path{Config: c, rng: rand.New(rand.NewPCG(c.Seed, 0))}
	a, b = &Link{path: p}, &Link{path: p}
	a.peer, b.peer = b, a
	return a, b
}

// AddBell gives the link a descriptor, so that a real node can sleep on it.
func (l *Link) AddBell() (err error) {
	l.wakeReader, l.wakeWriter, err = os.Pipe()
	return err
}

// Caps implements transport.Link.
func (l *Link) Caps() transport.Caps {
	return transport.Caps{MaxEager: l.MaxEager, MaxData: l.MaxData, PollCost: 4}
}

// Post implements transport.Link.
func (l *Link) Post(h wire.Header, payload []byte) transport.PostResult {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.peer.inbox) >= l.Room {
		return transport.NoRoom
	}
	if l.OnPost != nil {
		l.OnPost(h, payload)
	}
	f := l.enqueue(h, payload)
	f.inPlace = h.Kind == wire.Data && l.rng.IntN(2) == 0
	if f.inPlace {
		f.kept, l.kept = true, append(l.kept, f)
		return transport.InPlace
	}
	f.payload = slices.Clone(payload)
	if l.Socket && l.rng.IntN(3) == 0 {
		f.kept, l.kept = true, append(l.kept, f)
		return transport.Buffered
	}
	l.peer.wake()
	return transport.Sent
}

// Inject adds a frame behind the back of the link's owner, whether or not there is room.
func (l *Link) Inject(h wire.Header, payload []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enqueue(h, slices.Clone(payload))
	l.peer.wake()
}

// enqueue numbers a frame and puts it in the peer's inbox.
func (l *Link) enqueue(h wire.Header, payload []byte) *frame {
	h.Seq = l.seq
	l.seq++
	f := &frame{header: h, payload: payload, due: l.peer.clock + l.rng.IntN(l.MaxDelay+1)}
	l.peer.inbox = append(l.peer.inbox, f)
	return f
}

// copyPayload copies an in-place frame's bytes, so that it no longer reads the sender's memory.
func (f *frame) copyPayload() {
	if f.inPlace {
		f.payload, f.inPlace = slices.Clone(f.payload), false
	}
}

// release lets the first n frames that are kept leave.
func (l *Link) release(n int) {
	for _, f := range l.kept[:n] {
		f.copyPayload()
		f.kept = false
		l.peer.wake()
	}
	l.kept = slices.Delete(l.kept, 0, n)
}

// Push implements transport.Link.
func (l *Link) Push() transport.PushResult {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.rng.IntN(len(l.kept) + 1)
	l.release(n)
	p := transport.PushResult{Moved: n > 0, Drained: len(l.kept) == 0}
	for _, f := range l.kept {
		if f.inPlace {
			p.InPlacePending++
		}
	}
	return p
}

// Reclaim implements transport.Link.
func (l *Link) Reclaim() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range l.kept {
		f.copyPayload()
	}
	if !l.Socket {
		l.release(len(l.kept))
	}
}

// Poll implements transport.Link. It undoes Arm.
func (l *Link) Poll(s transport.Sink) (found bool, err error) {
	for range l.Room {
		f, err := l.next(!found)
		if f == nil {
			return found, err
		}
		found = true
		if !f.deliver(s) {
			break
		}
	}
	return found, nil
}

func (f *frame) deliver(s transport.Sink) bool {
	if !f.rest {
		return s.Frame(f.header, f.payload)
	}
	more := true
	for at := 0; at < len(f.payload); {
		from := at
		for _, piece := range s.Room(f.header.A, f.header.B+uint64(at), len(f.payload)-at) {
			at += copy(piece, f.payload[at:])
		}
		if at == from {
			break
		}
		more = s.Filled(f.header.A, at-from) && more
	}
	return more
}

// next removes a frame that is due, or the start of one.
func (l *Link) next(advance bool) (*frame, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.armed = false
	if advance {
		l.clock++
	}
	if len(l.inbox) == 0 && l.peer.closed {
		return nil, errors.New("the simulated peer is gone")
	}
	if len(l.inbox) == 0 || !l.isDue(l.inbox[0]) {
		return nil, nil //nolint:nilnil // nothing is due
	}
	f := l.inbox[0]
	if l.Socket && f.header.Kind == wire.Data && len(f.payload) > 0 && l.rng.IntN(3) == 0 {
		start, n := *f, l.rng.IntN(len(f.payload))
		start.payload, f.payload, f.rest = f.payload[:n], f.payload[n:], true
		f.header.B += uint64(n)
		return &start, nil
	}
	l.remove(0, 1)
	return f, nil
}

func (l *Link) isDue(f *frame) bool { return !f.kept && f.due <= l.clock }

// remove takes n frames out of the inbox, and wakes a peer that waits for room.
func (l *Link) remove(i, n int) {
	l.inbox = slices.Delete(l.inbox, i, i+n)
	if l.peer.wantsRoom {
		l.peer.wake()
	}
}

// Arm implements transport.Link.
func (l *Link) Arm(room bool) transport.Interest {
	l.mu.Lock()
	defer l.mu.Unlock()
	arriving := len(l.inbox) > 0 && !l.inbox[0].kept
	if arriving || len(l.kept) > 0 || l.peer.closed || room && len(l.peer.inbox) < l.Room {
		return 0
	}
	if l.woken && l.wakeReader != nil {
		_, _ = l.wakeReader.Read(make([]byte, 1))
	}
	l.armed, l.wantsRoom, l.woken = true, room, false
	return transport.Readable
}

func (l *Link) wake() {
	if l.armed && !l.closed {
		l.armed = false
		if l.wakeReader != nil {
			_, _ = l.wakeWriter.Write([]byte{0})
		}
		l.woken = true
	}
}

// Woken reports whether what the last Arm asked for has come, as Fd would.
func (l *Link) Woken() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.woken
}

// Fd implements transport.Link. It needs AddBell.
func (l *Link) Fd() int { return int(l.wakeReader.Fd()) }

// Sweep implements transport.Link.
func (*Link) Sweep(time.Duration) (bool, error) { return false, nil }

// Close implements transport.Link. If a frame is still kept, it and all after
// it are lost.
func (l *Link) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.kept) > 0 {
		l.peer.inbox = l.peer.inbox[:slices.Index(l.peer.inbox, l.kept[0])]
	}
	l.shut()
}

// Crash is Close that also loses some of the frames in flight: all from some point on.
func (l *Link) Crash() {
	l.mu.Lock()
	defer l.mu.Unlock()
	lost := false
	l.peer.inbox = slices.DeleteFunc(l.peer.inbox, func(f *frame) bool {
		lost = lost || f.kept || l.rng.IntN(2) == 0
		return lost
	})
	l.shut()
}

func (l *Link) shut() {
	l.closed, l.kept = true, nil
	l.peer.wake()
	if l.wakeReader != nil {
		_, _ = l.wakeReader.Close(), l.wakeWriter.Close()
	}
}
