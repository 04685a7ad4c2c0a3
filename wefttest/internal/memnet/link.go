package memnet

import (
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// maxInFlight is the bytes at which one direction of a link takes no more frames. Each frame counts for
	// frameCost more than its payload.
	maxInFlight = 16 << 20
	frameCost   = 64

	maxData = 256 << 10

	// framesPerPoll bounds one Poll.
	framesPerPoll = 64
)

// link is one end of a connection. It implements transport.Link and transport.Notifier. The callers of its
// unexported methods hold mu.
type link struct {
	mu   *sync.Mutex // This is the network's lock.
	host *Host
	peer *link

	inbox    container.FIFO[frame] // These are on their way to this end, or have arrived.
	inFlight int                   // This is the cost of the frames in inbox.
	sealed   bool                  // The inbox takes no more frames.
	closed   bool

	woke      func()
	armed     bool
	wantsRoom bool
	timer     *time.Timer // It fires when the first frame of an armed link arrives.
}

// frame is a frame on its way, or else the end of the link, which is never taken out of the inbox.
type frame struct {
	header  wire.Header
	payload []byte
	end     error
	arrival time.Time // It is zero while a stall holds the frame back.
}

func (f frame) held() bool { return f.arrival.IsZero() }

func (f frame) arrived() bool { return !f.held() && !time.Now().Before(f.arrival) }

func (f frame) cost() int { return frameCost + len(f.payload) }

// newLink returns near's end of a new link to far. The caller holds the network's lock.
func newLink(near, far *Host) *link {
	mu := &near.network.mu
	a, b := &link{mu: mu, host: near}, &link{mu: mu, host: far}
	a.peer, b.peer = b, a
	near.links[a], far.links[b] = struct{}{}, struct{}{}
	return a
}

func (*link) Caps() transport.Caps {
	return transport.Caps{MaxEager: wire.MaxEager, MaxData: maxData, PollCost: 1}
}

func (l *link) Post(h wire.Header, payload []byte) transport.PostResult {
	// Only this end takes up its room, so what it has now is still there after the copy.
	l.mu.Lock()
	room := l.hasRoom()
	l.mu.Unlock()
	if !room {
		return transport.NoRoom
	}
	f := frame{header: h, payload: slices.Clone(payload)}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peer.enqueue(f)
	return transport.Sent
}

func (l *link) hasRoom() bool { return l.peer.inFlight < maxInFlight }

// enqueue puts a frame on its way to this end.
func (l *link) enqueue(f frame) {
	if l.sealed {
		return
	}
	f.arrival = l.nextArrival()
	l.inbox.Push(f)
	l.inFlight += f.cost()
	l.sealed = f.end != nil
	l.wakeIfDue()
}

// nextArrival returns when a frame that leaves for this end now is to arrive, or zero during a stall.
func (l *link) nextArrival() time.Time {
	r := route{l.peer.host, l.host}
	if r.stalled() {
		return time.Time{}
	}
	return time.Now().Add(r.delay())
}

// release sends the frames that are held back on their way, unless the other host is stalled too.
func (l *link) release() {
	arrival := l.nextArrival()
	for i := range l.inbox.Len() {
		if f := l.inbox.At(i); f.held() {
			f.arrival = arrival
		}
	}
	l.wakeIfDue()
}

// keepWhile drops the first frame of the inbox for which keep is false, and all that are behind it.
func (l *link) keepWhile(keep func(frame) bool) {
	var kept container.FIFO[frame]
	l.inFlight = 0
	for l.inbox.Len() > 0 && keep(l.inbox.Peek()) {
		l.inFlight += l.inbox.Peek().cost()
		kept.Push(l.inbox.Pop())
	}
	l.inbox = kept
}

// dropHeld drops the frames that a stall holds back, but not the end of the link.
func (l *link) dropHeld() {
	last := l.inbox.Last()
	if last == nil || !last.held() {
		return
	}
	end := last.end
	l.keepWhile(func(f frame) bool { return !f.held() })
	if end != nil {
		l.inbox.Push(frame{end: end})
	}
}

// sever has Poll fail after the frames that have arrived.
func (l *link) sever(why error) {
	l.keepWhile(frame.arrived)
	l.inbox.Push(frame{end: why, arrival: time.Now()})
	l.sealed = true
	l.wakeIfDue()
}

// hangUp has the peer's Poll fail after the frames that are on their way.
func (l *link) hangUp() { l.peer.enqueue(frame{end: transport.ErrGone}) }

func (*link) Push() transport.PushResult { return transport.PushResult{Drained: true} }

func (*link) Reclaim() {}

func (l *link) Poll(s transport.Sink) (found bool, err error) {
	for range framesPerPoll {
		f, ok := l.take()
		if !ok || f.end != nil {
			return found, f.end
		}
		found = true
		if !s.Frame(f.header, f.payload) {
			break
		}
	}
	return found, nil
}

// take returns the first frame if it has arrived. It takes the lock itself.
func (l *link) take() (f frame, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.hasArrival() {
		return frame{}, false
	}
	if f := l.inbox.Peek(); f.end != nil {
		return f, true
	}
	f = l.inbox.Pop()
	l.inFlight -= f.cost()
	l.peer.wakeIfDue()
	return f, true
}

func (l *link) hasArrival() bool { return l.inbox.Len() > 0 && l.inbox.Peek().arrived() }

func (l *link) hasWork() bool { return l.hasArrival() || l.wantsRoom && l.hasRoom() }

func (l *link) Notify(woke func()) { l.woke = woke }

func (l *link) Arm(room bool) transport.Interest {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wantsRoom = room
	l.armed = !l.hasWork()
	if !l.armed {
		return 0
	}
	l.setTimer()
	return transport.Readable
}

// wakeIfDue wakes an armed link now if it has work, and else when its first frame arrives.
func (l *link) wakeIfDue() {
	switch {
	case !l.armed:
	case l.hasWork():
		l.armed = false
		l.woke()
	default:
		l.setTimer()
	}
}

func (l *link) setTimer() {
	if l.inbox.Len() == 0 || l.inbox.Peek().held() {
		return
	}
	left := time.Until(l.inbox.Peek().arrival)
	if l.timer == nil {
		l.timer = time.AfterFunc(left, l.onTimer)
	} else {
		l.timer.Reset(left)
	}
}

// onTimer takes the lock itself.
func (l *link) onTimer() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wakeIfDue()
}

func (*link) Fd() int { return -1 }

func (*link) Sweep(time.Duration) (again bool, err error) { return false, nil }

func (l *link) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hangUp()
	l.armed, l.sealed, l.inbox = false, true, container.FIFO[frame]{}
	if l.timer != nil {
		l.timer.Stop()
	}
	// A host must know of its link for as long as its stall could hold frames back for the other end.
	l.closed = true
	if l.peer.closed {
		delete(l.host.links, l)
		delete(l.peer.host.links, l.peer)
	}
}
