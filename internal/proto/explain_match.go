package proto

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/wire"
)

const (
	// scanned bounds the part of a queue that an explanation looks at.
	scanned = 64

	// named bounds the tags that it gives.
	named = 4
)

// tagText gives large tags in hex, since those are mostly fields of bits.
func tagText(tag uint64) string {
	if tag < 1<<20 {
		return strconv.FormatUint(tag, 10)
	}
	return fmt.Sprintf("%#x", tag)
}

func patternText(tag, ignore uint64) string {
	switch ignore {
	case 0:
		return "tag " + tagText(tag)
	case 1<<64 - 1:
		return "any tag"
	}
	return fmt.Sprintf("tag %#x ignoring %#x", tag&^ignore, ignore)
}

// series joins the distinct items, of which there may be more.
func series(items []string, more bool) string {
	var distinct []string
	for _, item := range items {
		if !slices.Contains(distinct, item) {
			distinct = append(distinct, item)
		}
	}
	last := len(distinct) - 1
	switch {
	case len(distinct) > named:
		return strings.Join(distinct[:named], ", ") + " and others"
	case more:
		return strings.Join(distinct, ", ") + " and perhaps others"
	case last == 0:
		return distinct[0]
	}
	return strings.Join(distinct[:last], ", ") + " and " + distinct[last]
}

// unmatched describes the messages that no receive has taken, if there are any.
func (x *explainer) unmatched() string {
	q := &x.engine.unexpected.order
	if x.conn != nil {
		q = &x.conn.matcher.unexpected.order
	}
	if x.waiting != "" || q.Empty() {
		return x.waiting
	}
	var tags []string
	noun := "tag"
	for a := range q.UpTo(scanned) {
		tags = append(tags, tagText(a.message.tag))
		if a.message.tag != q.First().message.tag {
			noun = "tags"
		}
	}
	whose, verb := "peer", "carry"
	if x.conn == nil {
		whose = "node"
	}
	if q.Len == 1 {
		verb = "carries"
	}
	messages, tagList := count(q.Len, "unmatched message"), series(tags, q.Len > scanned)
	x.waiting = fmt.Sprintf("the %s's %s %s %s %s", whose, messages, verb, noun, tagList)
	return x.waiting
}

// forMessage explains a receive or probe that has met none.
func (x *explainer) forMessage(op *Op) string {
	c, why := x.conn, x.unmatched()
	switch {
	case c == nil && why != "":
		return why
	case c == nil && x.engine.conns.Load() == 0:
		return "the node has no peer"
	case c == nil:
		return "no message is waiting from the node's " + count(int(x.engine.conns.Load()), "peer")
	case why == "" && c.matcher.claims.Empty():
		why = "no message from the peer is waiting"
	default:
		why = x.withClaimsAndCredit(why)
	}
	if s := x.peerStatus; s != nil && s.Sends == 0 && s.Receives > 0 {
		why += "; the peer is sending nothing, and itself waits for " + patterns(s)
	}
	for a := range x.engine.unexpected.order.UpTo(scanned) {
		if m := a.message; m.conn != c && op.matches(m.tag) {
			return fmt.Sprintf("%s; a message that matches has come from %s instead", why, m.conn.Owner)
		}
	}
	return why
}

// withClaimsAndCredit adds the claimed messages to a description of the unexpected ones, which may be empty.
// It also says if they have taken all of the peer's credit.
func (x *explainer) withClaimsAndCredit(why string) string {
	c := x.conn
	if n := c.matcher.claims.Len; n > 0 {
		if why != "" {
			why += ", and "
		}
		why += "the program holds " + count(n, "claimed message") + " of the peer's"
	}
	if c.credit.granted.Messages <= 0 && c.control.Len() == 0 && !c.credit.due() {
		why += "; they are all that Config.MaxUnmatched allows, so the peer can send no more until this side receives some"
	}
	return why
}

func patterns(s *wire.PeerStatus) string {
	var texts []string
	for _, p := range s.Oldest {
		texts = append(texts, patternText(p.Tag, p.Ignore))
	}
	return series(texts, s.Receives > uint64(len(texts)))
}

// theirReceives is a clause on what the peer has posted, if it has said.
func (x *explainer) theirReceives() string {
	switch s := x.peerStatus; {
	case s == nil:
		return ""
	case s.Receives > 0:
		return "; the peer waits for " + patterns(s)
	case s.AnyPeer > 0:
		return "; the peer has " + count(s.AnyPeer, "receive") + " for any peer"
	}
	return "; the peer has no receive posted"
}

// forCTS explains a message that the peer knows of and has not received.
func (x *explainer) forCTS(op *Op) string {
	c := x.conn
	switch {
	case op.confirmedEarly():
		return forReceipt
	case op.task != nil && op.task.round != 0 || op.moved > 0:
		return fmt.Sprintf("%d of its %d bytes have gone, and %s are to carry the rest", op.moved, op.Len, x.mover())
	case op.Kind == Active:
		return "the peer's handler has yet to fetch it"
	case op.Kind == Reply:
		return forAnswer
	case op.queue == &c.sender.throttled:
		return "it has no credit: the peer stores as many unmatched bytes as its Config.MaxUnmatchedBytes allows" +
			x.theirReceives()
	}
	// Only a peer that has answered since the message left is known to have no receive for it.
	known := x.peerStatus != nil && op.id <= c.Status.askedID
	for a := range c.matcher.unexpected.order.UpTo(scanned) {
		m, both := a.message, "both sides are in a send that waits for its receive"
		if op.Len > c.Caps.MaxEager && m.size > c.Caps.MaxEager {
			both = "both sides are in a large send"
		}
		switch {
		case m.id == 0:
		case known && m.id <= c.Status.heardID:
			return fmt.Sprintf("%s and neither has posted a receive for the other's; the peer's has tag %s",
				both, tagText(m.tag))
		default:
			return fmt.Sprintf("%s; this side has posted no receive for the peer's, with tag %s, "+
				"and the peer has not taken this one", both, tagText(m.tag))
		}
	}
	why := "it waits for its receive"
	if op.Len > c.Caps.MaxEager {
		why = fmt.Sprintf("a message of over %d KiB waits for its receive", c.Caps.MaxEager>>10)
	}
	if known {
		return why + ", and none has matched" + x.theirReceives()
	}
	return why + ", and the peer has not taken it"
}
