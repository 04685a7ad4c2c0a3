package packet

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
)

// fakeDevice counts its registrations.
type fakeDevice struct {
	registered int
	refuses    bool
	arms       int
	event      bool
}

func (d *fakeDevice) Register([]byte) (Key, func(), error) {
	if d.refuses {
		return 0, nil, errors.New("no memory may be locked")
	}
	d.registered++
	return 7, func() { d.registered-- }, nil
}

func (*fakeDevice) Poll()              {}
func (*fakeDevice) Active() bool       { return false }
func (*fakeDevice) Fd() int            { return -1 }
func (d *fakeDevice) Arm()             { d.arms++ }
func (d *fakeDevice) TakeEvents() bool { return d.event }

// fakeRail reads a packet from the link's memory only when it delivers it, as a device does.
type fakeRail struct {
	t      *testing.T
	random *rand.Rand
	peer   *fakeRail
	rate   int

	queued, flying []fakeSend
	tickets        Ticket
	held, packets  int
	broken, closed bool
	failsPosts     bool
	losesAll       bool
	neverCompletes bool
}

type fakeSend struct {
	ticket Ticket
	packet []byte
	again  bool
}

func (*fakeRail) Name() string { return "fake" }
func (*fakeRail) Slot() int    { return 0 }
func (r *fakeRail) Rate() int  { return r.rate }

func (r *fakeRail) Send(packet []byte, key Key, again bool) (Ticket, bool) {
	if key != 7 || r.closed {
		r.t.Fatal("a packet was sent from memory that is not registered, or on a rail that is closed")
	}
	if r.random.IntN(10) == 0 {
		return 0, false
	}
	r.tickets++
	r.queued = append(r.queued, fakeSend{r.tickets, packet, again})
	return r.tickets, true
}

func (r *fakeRail) Busy(t Ticket) bool {
	is := func(s fakeSend) bool { return s.ticket == t && s.again }
	return r.neverCompletes || slices.ContainsFunc(r.flying, is) || slices.ContainsFunc(r.queued, is)
}

func (r *fakeRail) Repost(int) { r.held-- }
func (*fakeRail) Rest()        {}

func (r *fakeRail) Flush() {
	if r.failsPosts && len(r.queued) > 0 {
		r.broken, r.queued = true, nil
	}
	if r.losesAll {
		r.queued = nil
	}
	r.flying, r.queued = append(r.flying, r.queued...), nil
}

func (r *fakeRail) Poll(into []Packet) ([]Packet, error) {
	if r.closed {
		r.t.Fatal("a rail was polled after Close")
	}
	from := r.peer
	if from == nil {
		return into, r.Fault()
	}
	for n := r.random.IntN(len(from.flying) + 1); n > 0 && !from.closed && !from.broken && !r.broken; n-- {
		i := r.random.IntN(len(from.flying))
		into = append(into, Packet{Bytes: bytes.Clone(from.flying[i].packet)})
		from.flying = slices.Delete(from.flying, i, i+1)
		r.packets++
		r.held++
	}
	return into, r.Fault()
}

func (r *fakeRail) Fault() error {
	if r.broken {
		return errors.New("unplugged")
	}
	return nil
}

func (*fakeRail) Polled() bool    { return true }
func (r *fakeRail) Sending() bool { return len(r.flying) > 0 || r.neverCompletes }

func (r *fakeRail) Close() {
	if r.closed || r.held != 0 {
		r.t.Errorf("a rail is closed twice, or with %d buffers not given back", r.held)
	}
	r.closed = true
}
