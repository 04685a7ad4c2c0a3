package proto

import "github.com/weftcomm/weft/internal/wire"

// resequencer is the Sink of an unordered link. It holds each early frame
// until its turn, so the rest of the package sees only order.
//
// Frames that say where their bytes belong land at once, and are never copied
// aside. So puts pass one another here, as they do on a bus with relaxed
// ordering. They still take their turn, as an empty entry, so that no signal,
// Flush or Fin is acted on before the bytes ahead of it.
type resequencer struct {
	*inbound
	next  uint32
	early map[uint32]earlyFrame
}

type earlyFrame struct {
	header  wire.Header
	payload *message // It is nil if the payload has landed already.
}

func (r *resequencer) Frame(h wire.Header, payload []byte) bool {
	c := (*Conn)(r.inbound)
	if h.Seq != r.next {
		return r.hold(h, payload)
	}
	more := r.inbound.Frame(h, payload)
	// Nothing else would bring the held frames out, so this does not stop for
	// a completed receive.
	for r.next++; c.fault == nil; r.next++ {
		f, ok := r.early[r.next]
		if !ok {
			break
		}
		delete(r.early, r.next)
		if f.payload != nil {
			if c.paused {
				c.resume()
			}
			more = r.inbound.Frame(f.header, f.payload.data) && more
			f.payload.free()
		}
	}
	return more && !c.paused
}

func (r *resequencer) hold(h wire.Header, payload []byte) bool {
	c := (*Conn)(r.inbound)
	if _, twice := r.early[h.Seq]; twice || h.Seq-r.next > uint32(c.Caps.MaxReorder) {
		return c.violation("a frame too far out of turn", h)
	}
	if r.early == nil {
		r.early = map[uint32]earlyFrame{}
	}
	if c.landsEarly(h) {
		r.early[h.Seq] = earlyFrame{header: h}
		return r.inbound.Frame(h, payload)
	}
	if len(payload) > wire.MaxEager {
		return c.violation("a frame over the size limit", h)
	}
	m := newMessage(len(payload))
	copy(m.data, payload)
	r.early[h.Seq] = earlyFrame{h, m}
	return true
}

func (c *Conn) landsEarly(h wire.Header) bool {
	switch h.A & wire.IDKind {
	case wire.StreamID:
		return false
	case wire.WriteIDs:
		return h.Kind == wire.Data && h.A&^wire.IDKind <= c.writesSeen
	default:
		return h.Kind == wire.Data || h.Kind == wire.Put
	}
}
