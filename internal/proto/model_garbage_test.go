package proto

import (
	"encoding/binary"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// garble has s send frames that its engine knows nothing of. Their numbers are near
// those of transfers and handles that exist. FuzzRDMA does as much for RDMA movers.
func (r *run) garble(s *side) {
	if s.gone || s.mover != nil {
		return
	}
	r.note(s, "side", "sends garbage")
	s.tainted, s.peer.tainted = true, true
	for _, a := range slices.Concat(s.asked, s.peer.asked) {
		a.tainted = true
	}
	number := func() uint64 {
		return pick(r, 0, 1, r.rng.Uint64N(4), r.rng.Uint64N(12), r.rng.Uint64N(300),
			areaSize-r.rng.Uint64N(20), -r.rng.Uint64N(20))
	}
	for range 1 + r.rng.IntN(4) {
		victim := s.peer.conn
		recent := pick(r, victim.sender.lastID, victim.receiver.lastID, wire.WriteIDs|victim.target.writesSeen,
			wire.ReadIDs|victim.initiator.readsSent, wire.ReadIDs|victim.target.readsSeen)
		h := wire.Header{Kind: wire.Kind(r.rng.IntN(int(wire.LastKind) + 2)),
			A: pick(r, number(), recent, recent-r.rng.Uint64N(3)), B: number()}
		h.Kind = pick(r, h.Kind, pick(r, wire.Data, wire.Put, wire.Write, wire.Read, wire.Atomic, wire.CTS))
		payload := body(r.rng.IntN(99), r.size(300))
		switch h.Kind {
		case wire.Spans, wire.Write, wire.Read:
			h.A, h.B, payload = 1+r.rng.Uint64N(2), 0, wire.AppendSpan(nil, wire.Span{Offset: number(), Len: number()})
		case wire.Data:
			if takers := append(victim.receiver.incoming.all(), victim.initiator.readsByID.all()...); len(takers) > 0 {
				h.A = pick(r, takers...).id
			} else if r.oneIn(2) {
				s.link.Inject(wire.Header{Kind: wire.Write, A: 1}, wire.AppendSpan(nil, wire.Span{Offset: areaSize - 40, Len: 40}))
				h.A = wire.WriteIDs | (victim.target.writesSeen + 1)
			}
		case wire.CTS:
			h.A = victim.sender.lastID - r.rng.Uint64N(2)
		case wire.Put:
			h.A = 1 + r.rng.Uint64N(2)
		case wire.Atomic:
			h.A, payload = 1+r.rng.Uint64N(2), wire.AppendOperation(nil,
				wire.Operation{Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}, Fetch: r.oneIn(2)})
		case wire.ActiveRTS:
			payload = binary.LittleEndian.AppendUint64(nil, number())
		default:
		}
		s.link.Inject(h, payload)
		s.lawless = s.lawless || h.Kind > wire.LastKind
	}
}
