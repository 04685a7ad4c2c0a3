package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// The conditions for which a side sleeps. The sleeper stores these and then checks the ring, while its peer
// changes the ring and then loads them. So one of the two always sees the other's store, and only a sleeper
// has its doorbell rung. The peer only reads the word, so a link that is armed again after each poll moves
// no cache line for that.
const (
	forFrames = 1 << iota
	forRoom
)

const (
	// dataChunk is the step of the pipeline: the receiver copies one chunk out
	// while the sender copies the next one in.
	dataChunk = 32 << 10

	// trimAfter is how long a payload area lies unused before its pages are freed.
	trimAfter = time.Second
)

// offer is a file that the peer has passed, or why it was not kept.
type offer struct {
	file int
	lost error
}

// wakeByte is sent on the socket to wake a sleeping peer.
var wakeByte = []byte{0}

// link is a transport.Link on one segment.
type link struct {
	out          writer
	in           reader
	asleep       *atomic.Uint64 // The conditions for which this side sleeps, or 0.
	peerAsleep   *atomic.Uint64
	armedFor     uint64 // This is what was last stored in asleep.
	polled       bool   // Poll has been called since Arm.
	untilBackOff int    // Frames to receive before the next back-off. Each Post resets it to backOffAfter.
	unannounced  int    // This many bytes have been posted with no wake-up. See PostPipe.

	segment []byte
	side    int // It is 1 for the dialler, and 0 for the listener.
	socket  int
	peerPid int32 // If it is not 0, it stands in for the socket's own record of the peer.
	quota   mapped.Quota

	port     *port
	doorbell *doorbell
	bit      int
	hosts    bool // The doorbell lies in this link's segment.

	// Drain reads the socket with no lock of the caller's.
	socketMu sync.Mutex
	closed   bool
	files    []offer               // The files that the peer has offered, oldest first.
	fault    atomic.Pointer[error] // The socket's failure, which Poll reports once the ring is empty.

	swept      uint32        // The value of out.at.bytes at the last Sweep.
	quietSince time.Duration // When swept last changed, or 0 if the area's pages are free.
}

// newLink takes over a mapped segment and a connected socket. The link has no doorbell yet.
func newLink(p *port, segment []byte, socket int, dialled bool) *link {
	me := 0
	if dialled {
		me = 1
	}
	smallPages(segment)
	l := &link{port: p, side: me, segment: segment, socket: socket, untilBackOff: backOffAfter}
	l.out.ring, l.asleep = side(segment, me)
	l.in.ring, l.peerAsleep = side(segment, 1-me)
	l.out.readerAsleep = l.peerAsleep
	return l
}

func (*link) Caps() transport.Caps {
	return transport.Caps{MaxEager: maxFrame, MaxData: dataChunk, PollCost: 1}
}

func (l *link) Post(h wire.Header, payload []byte) transport.PostResult {
	sys.RaceSync()
	w := &l.out
	seq, n := w.at.slots, len(payload)
	slot := &w.slots[seq%slotCount]
	if mem.IsWords(n) && seq-uint32(w.seen) < usableSlots {
		mem.CopyWords(&slot.Rest[0], &payload[0], n)
	} else if !w.store(slot, payload) {
		return transport.NoRoom
	}
	slot.A, slot.B = h.A, h.B
	slot.Head.Store(wire.Word(h.Kind, seq, n))
	sys.RaceFence()
	w.at.slots, l.untilBackOff = seq+1, backOffAfter
	if l.peerAsleep.Load()&forFrames != 0 {
		l.wakePeer()
	} else if seq%4 == 0 {
		// The atomic store waits for its cache line, so prefetch the lines of later slots now, including
		// those that the reader's hardware prefetcher has taken back.
		mem.PrefetchWrite4(&w.slots[(seq+4)%slotCount])
		mem.PrefetchWrite4(&w.slots[(seq+writeAhead)%slotCount])
	}
	return transport.Sent
}

func (l *link) PostList(h wire.Header, pieces [][]byte) transport.PostResult {
	sys.RaceSync()
	w, n := &l.out, mem.List(pieces).Len()
	slot := &w.slots[w.at.slots%slotCount]
	place, ok := w.reserve(slot, n)
	if !ok {
		return transport.NoRoom
	}
	w.bulk.copy(place, pieces)
	l.publish(slot, h, place)
	l.announce()
	return transport.Sent
}

// publish adds to the ring the frame whose payload has been written to place. Post does the same in line.
func (l *link) publish(slot *mem.Slot, h wire.Header, place []byte) {
	w := &l.out
	w.markRestart(slot, place)
	slot.A, slot.B = h.A, h.B
	slot.Head.Store(wire.Word(h.Kind, w.at.slots, len(place)))
	sys.RaceFence()
	w.at.slots, l.untilBackOff = w.at.slots+1, backOffAfter
}

// announce wakes the peer, if it sleeps, for the frames that have been published.
func (l *link) announce() {
	l.unannounced = 0
	if l.peerAsleep.Load()&forFrames != 0 {
		l.wakePeer()
	}
}

func (*link) Push() transport.PushResult { return transport.PushResult{Drained: true} }

func (l *link) Reclaim() { l.announcePiped() }

func (l *link) wakePeer() {
	if !l.doorbell.theirs.ring(l.bit) {
		return
	}
	// A full socket already holds a wake-up.
	if _, err := sys.Send(l.socket, wakeByte, nil); err != nil && !errors.Is(err, sys.ErrAgain) {
		l.port.wakePeer(l.doorbell)
	}
}

func (l *link) Join(id int, woke func()) transport.Port {
	l.port.mu.Lock()
	defer l.port.mu.Unlock()
	l.doorbell.ids[l.bit], l.port.woke = int32(id), woke
	return l.port
}

func (l *link) Drain() (open bool) {
	l.socketMu.Lock()
	defer l.socketMu.Unlock()
	if l.closed {
		return true
	}
	switch err := l.readSocket(); {
	case err == nil || errors.Is(err, sys.ErrAgain):
		return true
	case errors.Is(err, unix.ECONNRESET):
		l.fault.Store(&transport.ErrGone)
	default:
		l.fault.Store(new(fmt.Errorf("reading the wake-up socket: %w", err)))
	}
	return false
}

func (l *link) Arm(room bool) transport.Interest {
	l.announcePiped()
	if l.in.reported != l.in.at {
		l.report()
	}
	want := uint64(forFrames)
	if room {
		want |= forRoom
	}
	l.setAsleep(want)
	l.polled = false
	if l.in.hasFrame() || l.fault.Load() != nil || room && l.out.read.Load() != l.out.seen {
		return 0
	}
	return transport.Readable
}

func (l *link) setAsleep(conditions uint64) {
	if l.armedFor != conditions {
		l.armedFor = conditions
		l.asleep.Store(conditions)
		sys.RaceFence()
	}
}

func (l *link) Prefetch() {
	for _, r := range [...]struct {
		*ring
		at position
	}{{&l.in.ring, l.in.at}, {&l.out.ring, l.out.at}} {
		mem.PrefetchWrite(&r.slots[r.at.slots%slotCount])
		if r.at.bytes != 0 {
			mem.PrefetchWrite(&mem.Slots(r.area[r.at.bytes%areaSize:])[0])
		}
	}
}

func (l *link) Fd() int { return l.socket }

func (l *link) Sweep(now time.Duration) (bool, error) {
	written := l.out.at.bytes
	if written != l.swept {
		l.swept, l.quietSince = written, now
	}
	if l.quietSince == 0 {
		return false, nil
	}
	if now-l.quietSince < trimAfter || uint32(l.out.read.Load()>>32) != written {
		return true, nil
	}
	sys.FreePages(l.out.area)
	l.quietSince, l.out.bulk.workingSet = 0, workingSet{}
	return false, nil
}

func (l *link) Close() {
	var shared *doorbell
	if l.doorbell != nil {
		shared = l.port.leave(l)
	}
	if !l.hosts {
		headroom.Unmap(l.segment)
	}
	l.closeSocket()
	if shared != nil {
		l.port.wake(shared)
	}
}

func (l *link) closeSocket() {
	l.socketMu.Lock()
	defer l.socketMu.Unlock()
	l.closed = true
	sys.Close(l.socket)
	for _, o := range l.files {
		if o.lost == nil {
			sys.Close(o.file)
		}
	}
}
