package stripe

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// sink is the transport.Sink of a stripe's link. It takes a part's bytes only in order, and none from outside
// the part, so a receive that completes has had every byte once. It drops those of a receive that was cancelled.
type sink struct {
	stripe  *stripe
	room    [1][]byte
	filling *transfer // This is the transfer that room lies in.
	fault   error
}

func (k *sink) Frame(h wire.Header, payload []byte) bool {
	switch {
	case h.Kind == wire.Withdraw:
		k.refuse(h.A)
	case h.Kind != wire.Data:
		k.fault = fmt.Errorf("the peer sent a frame of kind %d", h.Kind)
	case len(payload) > 0 && k.Room(h.A, h.B, len(payload)) != nil:
		mem.Copy(k.room[0], payload)
		k.Filled(h.A, len(payload))
	}
	return k.fault == nil
}

func (k *sink) refuse(serial uint64) {
	s := k.stripe
	if t := s.set.receive(serial); t != nil {
		t.parts[s.index] = part{}
		s.set.finishPart(t, s.index, true)
	}
}

func (k *sink) Room(serial, offset uint64, most int) [][]byte {
	t := k.stripe.set.receive(serial)
	if t == nil {
		return nil
	}
	p := t.parts[k.stripe.index]
	if offset != uint64(p.from) || most > p.len() {
		k.fault = fmt.Errorf("the peer sent %d bytes for offset %d, and those from %d to %d were due",
			most, offset, p.from, p.to)
		return nil
	}
	k.filling, k.room[0] = t, t.buf[p.from:][:most]
	return k.room[:]
}

func (k *sink) Filled(_ uint64, n int) bool {
	s, t := k.stripe, k.filling
	p := &t.parts[s.index]
	p.from += n
	s.set.mover.arrived.Add(uint64(n))
	if p.len() == 0 {
		s.set.finishPart(t, s.index, false)
	}
	return true
}

// forget drops the pointers to a buffer, which would keep it from the collector.
func (k *sink) forget() { k.filling, k.room[0] = nil, nil }
