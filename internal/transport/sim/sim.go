// Package sim is a transport for tests. From a seed it delays and reorders
// frames or just writes, runs out of room, and reads lent payloads late, as a
// network card does. Its time is the count of calls, so one goroutine's run replays exactly.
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
	Overtake int // 0 keeps frames in order
	MaxDelay int // in polls by the receiver
	Room     int // frames in flight each way
	MaxEager int
	MaxData  int

	// Relaxed lets only writes to regions overtake, and only other such writes, as
	// PCIe's relaxed ordering does. Any other frame pushes those ahead of it.
	Relaxed bool
}

// Link is one end of a simulated path. The two ends may be used at once.
type Link struct {
	*path
	peer *Link

	inbox  []*frame // in order of posting
	loans  []*frame // this end's frames that are still lent
	seq    uint32
	clock  int
	closed bool
	bell   *os.File // readable when this end should wake; nil without AddBell
	ringer *os.File
	armed  bool
	rung   bool

	overtaken int
}

type path struct {
	Config
	mu  sync.Mutex
	rng *rand.Rand
}

type frame struct {
	header  wire.Header
	payload []byte
	lent    bool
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
	l.bell, l.ringer, err = os.Pipe()
	return err
}

// Overtaken counts the frames that arrived here ahead of an earlier one.
func (l *Link) Overtaken() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.overtaken
}

// Caps implements transport.Link.
func (l *Link) Caps() transport.Caps {
	return transport.Caps{Overtake: l.Overtake, MaxEager: l.MaxEager, MaxData: l.MaxData, PollCost: 4}
}

// Post implements transport.Link.
func (l *Link) Post(h wire.Header, payload []byte) transport.Posted {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.peer.inbox) >= l.Room {
		return transport.Refused
	}
	h.Seq = l.seq
	l.seq++
	f := &frame{header: h, payload: payload, lent: true, due: l.peer.clock + l.rng.IntN(l.MaxDelay+1)}
	l.peer.inbox = append(l.peer.inbox, f)
	if h.Kind == wire.Data && l.rng.IntN(2) == 0 {
		l.loans = append(l.loans, f)
		return transport.Lent
	}
	l.read(f)
	return transport.Sent
}

// read takes a frame's bytes from the sender's memory.
func (l *Link) read(f *frame) {
	f.payload, f.lent = slices.Clone(f.payload), false
	l.peer.wake()
}

func (l *Link) endLoans(n int) {
	for _, f := range l.loans[:n] {
		l.read(f)
	}
	l.loans = slices.Delete(l.loans, 0, n)
}

// Push implements transport.Link.
func (l *Link) Push() transport.Pushed {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.rng.IntN(len(l.loans) + 1)
	l.endLoans(n)
	return transport.Pushed{Moved: n > 0, Drained: len(l.loans) == 0, Loans: len(l.loans)}
}

// Reclaim implements transport.Link.
func (l *Link) Reclaim() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLoans(len(l.loans))
}

// Poll implements transport.Link.
func (l *Link) Poll(s transport.Sink) (found bool, err error) {
	for range l.Room {
		f, err := l.next(!found)
		if f == nil {
			return found, err
		}
		if found = true; !s.Frame(f.header, f.payload) {
			break
		}
	}
	return found, nil
}

// next removes a frame that is due.
func (l *Link) next(advance bool) (*frame, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if advance {
		l.clock++
	}
	if len(l.inbox) == 0 && l.peer.closed {
		return nil, errors.New("the simulated peer is gone")
	}
	for i, f := range l.reachable() {
		if !f.lent && f.due <= l.clock {
			if i > 0 {
				l.overtaken++
			}
			l.inbox = slices.Delete(l.inbox, i, i+1)
			l.peer.wake()
			return f, nil
		}
	}
	return nil, nil //nolint:nilnil // nothing is due
}

// reachable returns the frames that may arrive next.
func (l *Link) reachable() []*frame {
	for i, f := range l.inbox {
		if int(f.header.Seq-l.inbox[0].header.Seq) > l.Overtake {
			return l.inbox[:i]
		}
		if l.Relaxed && !isWrite(f.header) {
			return l.inbox[:max(i, 1)]
		}
	}
	return l.inbox
}

func isWrite(h wire.Header) bool {
	return h.Kind == wire.Put || h.Kind == wire.Spans || h.Kind == wire.Write || h.Kind == wire.Data && h.A&wire.IDKind == wire.WriteIDs
}

// Arm implements transport.Link.
func (l *Link) Arm(room bool) transport.Interest {
	l.mu.Lock()
	defer l.mu.Unlock()
	arriving := slices.ContainsFunc(l.reachable(), func(f *frame) bool { return !f.lent })
	if arriving || len(l.loans) > 0 || l.peer.closed || room && len(l.peer.inbox) < l.Room {
		return 0
	}
	if l.rung {
		l.rung = false
		_, _ = l.bell.Read(make([]byte, 1))
	}
	l.armed = true
	return transport.Readable
}

func (l *Link) wake() {
	if l.armed && l.bell != nil && !l.closed {
		l.armed, l.rung = false, true
		_, _ = l.ringer.Write([]byte{0})
	}
}

// Fd implements transport.Link. It needs AddBell.
func (l *Link) Fd() int { return int(l.bell.Fd()) }

// Sweep implements transport.Link.
func (*Link) Sweep(time.Duration) (bool, error) { return false, nil }

// Close implements transport.Link. If a frame is still lent, it and all after
// it are lost.
func (l *Link) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.loans) > 0 {
		l.peer.inbox = l.peer.inbox[:slices.Index(l.peer.inbox, l.loans[0])]
	}
	l.shut()
}

// Crash is Close that also loses some of the frames in flight: on an ordered
// link, all from some point on.
func (l *Link) Crash() {
	l.mu.Lock()
	defer l.mu.Unlock()
	lost := false
	l.peer.inbox = slices.DeleteFunc(l.peer.inbox, func(f *frame) bool {
		lost = lost && l.Overtake == 0 || f.lent || l.rng.IntN(2) == 0
		return lost
	})
	l.shut()
}

func (l *Link) shut() {
	l.closed, l.loans = true, nil
	l.peer.wake()
	if l.bell != nil {
		_, _ = l.bell.Close(), l.ringer.Close()
	}
}
