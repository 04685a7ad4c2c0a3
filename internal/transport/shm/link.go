package shm

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// What a side sleeps for. The sleeper stores these and then looks at the ring;
// its peer changes the ring and then loads them. So one of the two always sees
// the other, and only a sleeper costs a system call.
const (
	forFrames = 1 << iota
	forRoom
)

const (
	// dataChunk is the step of the pipeline: the receiver copies one chunk out
	// while the sender copies the next one in.
	dataChunk = 32 << 10

	// One Poll takes at most this much.
	pollFrames = 64
	pollBytes  = 256 << 10

	// trimAfter is how long an area lies unused before its pages are freed.
	trimAfter = time.Second
)

var errGone = errors.New("its process ended or aborted the endpoint")

type link struct {
	out        writer
	in         reader
	asleep     *atomic.Uint64
	peerAsleep *atomic.Uint64
	armed      bool
	fault      error // the socket failed; reported once the ring is empty

	segment []byte
	socket  int

	swept      uint32 // out.at.bytes at the last Sweep
	quietSince time.Duration
}

// newLink takes over a mapped segment and a connected socket.
func newLink(segment []byte, socket int, dialled bool) *link {
	me := 0
	if dialled {
		me = 1
	}
	l := &link{segment: segment, socket: socket}
	l.out.ring, l.asleep = side(segment, me)
	l.in.ring, l.peerAsleep = side(segment, 1-me)
	return l
}

func (*link) Caps() transport.Caps {
	return transport.Caps{MaxEager: maxFrame, MaxData: dataChunk, PollCost: 1}
}

func (l *link) Post(h wire.Header, payload []byte) transport.Posted {
	sys.RaceSync()
	if !l.out.put(h, payload) {
		return transport.Refused
	}
	if l.peerAsleep.Load()&forFrames != 0 {
		l.wakePeer()
	}
	return transport.Sent
}

func (*link) Push() transport.Pushed { return transport.Pushed{Drained: true} }

func (*link) Reclaim() {}

func (l *link) Poll(s transport.Sink) (bool, error) {
	if l.armed {
		l.armed = false
		l.asleep.Store(0)
	}
	w, ok := l.in.head()
	if !ok {
		return false, l.fault
	}
	start := l.in.at
	for ok {
		sys.RaceSync()
		h, payload, err := l.in.take(w)
		if err != nil {
			return true, err
		}
		more := s.Frame(h, payload)
		if l.in.owesReport() {
			l.report()
		}
		if !more || l.in.at.slots-start.slots >= pollFrames || l.in.at.bytes-start.bytes >= pollBytes {
			break
		}
		w, ok = l.in.head()
	}
	return true, nil
}

// report gives the writer back the room that has been read.
func (l *link) report() {
	l.in.reported = l.in.at
	l.in.read.Store(l.in.at.word())
	if l.peerAsleep.Load()&forRoom != 0 {
		l.wakePeer()
	}
}

func (l *link) wakePeer() {
	if l.peerAsleep.Swap(0) != 0 {
		// A full socket has rung already, and Arm finds a broken one.
		bell := [1]byte{}
		_, _ = sys.Send(l.socket, bell[:], nil)
	}
}

func (l *link) Arm(room bool) transport.Interest {
	// Old rings are cleared here, before sleep, so that they cost nothing
	// between a wake-up and the frame that caused it.
	var rings [64]byte
	switch n, err := sys.Recv(l.socket, rings[:]); {
	case n > 0 || errors.Is(err, sys.ErrAgain):
	case err == nil || errors.Is(err, unix.ECONNRESET):
		l.fault = errGone
	default:
		l.fault = fmt.Errorf("reading the wake-up socket: %w", err)
	}
	if l.in.reported != l.in.at {
		l.report()
	}
	want := uint64(forFrames)
	if room {
		want |= forRoom
	}
	l.armed = true
	l.asleep.Store(want)
	if _, ok := l.in.head(); ok || l.fault != nil || room && l.out.read.Load() != l.out.seen {
		return 0
	}
	return transport.Readable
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
	freePages(l.out.area)
	l.quietSince = 0
	return false, nil
}

func (l *link) Close() {
	sys.Close(l.socket)
	_ = unix.Munmap(l.segment) // fails only for what is not a mapping
}
