package proto

import (
	"math/bits"
	"sync"

	"github.com/weftcomm/weft/internal/container"
)

// maxIndexes is how many distinct masks one queue indexes, since each costs
// memory for every message. A search under a further mask walks the queue.
const maxIndexes = 16

// message is a message that has arrived before its receive, or one that an RTS has announced.
type message struct {
	conn      *Conn
	tag       uint64
	size      int
	id        uint64 // It is 0 if the sender waits for no reply.
	serial    uint64 // This orders the node's messages by arrival.
	announced bool   // The bytes are still with the sender.
	hidden    bool   // It has been taken out of the node's queue; see hideAnnounced.
	data      []byte
	claimed   *Claimed // The message waits in this claim, or a receive has taken it from there.

	inConn, inNode queueEntry
	rendezvous
}

// Messages are pooled by capacity, in powers of two from smallestData.
const smallestData = 32

var messagePools [12]sync.Pool

func poolFor(size int) int { return bits.Len(uint(max(size, 1)-1) / smallestData) }

func newMessage(size int) *message {
	class := poolFor(size)
	m, ok := messagePools[class].Get().(*message)
	if !ok {
		m = &message{data: make([]byte, smallestData<<class)}
		m.inConn.Item, m.inNode.Item = &m.inConn, &m.inNode
		m.inConn.message, m.inNode.message = m, m
	}
	m.data = m.data[:size]
	return m
}

// setPayload gives an announced message its bytes, which makes it an eager one.
func (m *message) setPayload(payload []byte) {
	spare := newMessage(len(payload))
	m.data, spare.data = spare.data, m.data
	spare.free()
	copy(m.data, payload)
	m.arrivedWhole()
}

// arrivedWhole notes that the bytes of an announced message are here, and its sender is done.
func (m *message) arrivedWhole() {
	m.announced = false
	if !m.active {
		m.conn.matcher.forgetID(m.id)
		m.id = 0
	}
}

// bytes returns the contents of a message that is not announced.
func (m *message) bytes() []byte {
	if m.kept != nil {
		return m.kept
	}
	return m.data
}

// free returns m to its pool. It clears what newMessage does not set, so that a reused message is like a new one.
func (m *message) free() {
	m.conn, m.tag, m.size, m.id, m.serial = nil, 0, 0, 0, 0
	m.announced, m.hidden, m.claimed, m.rendezvous = false, false, nil, rendezvous{}
	messagePools[poolFor(cap(m.data))].Put(m)
}

// queueEntry is a message's place in one unexpectedQueue.
type queueEntry struct {
	container.Node[queueEntry]
	message *message
	entries *indexEntry
}

// indexEntry is a queueEntry's place in one index.
type indexEntry struct {
	container.Node[queueEntry]
	index *index
	next  *indexEntry // This is the same queueEntry's place in another index.
}

var entryPool = sync.Pool{New: func() any { return new(indexEntry) }}

// index sorts a queue by the bits of the tag that one mask keeps.
type index struct {
	ignore      uint64
	buckets     container.Table[uint64, queueEntry]
	lastIndexed *container.Node[queueEntry] // Entries after this one are not in buckets yet.
	grown       bool
}

// unexpectedQueue holds unexpected messages, which have arrived before their receives. It is searched by a
// receive's tag and mask. An index is made at the first deep search under its mask, and catches up at each
// later one, so a search takes constant time on average.
type unexpectedQueue struct {
	order   container.List[queueEntry]
	indexes []*index
}

// insert puts a message in its place, by its serial.
func (q *unexpectedQueue) insert(a *queueEntry) {
	q.order.InsertBefore(&a.Node, firstAfter(q.order, a))
	for _, x := range q.indexes {
		if x.lastIndexed != nil && x.lastIndexed.Item.message.serial > a.message.serial {
			key := a.message.tag &^ x.ignore
			bucket := x.buckets[key]
			bucket.InsertBefore(&x.entryFor(a).Node, firstAfter(bucket, a))
			x.buckets[key] = bucket
		}
	}
}

// firstAfter returns the first node of l that arrived after a, or nil. A new message belongs near the tail,
// and one that is given back near the head, so the search starts from both.
func firstAfter(l container.List[queueEntry], a *queueEntry) *container.Node[queueEntry] {
	later := func(n *container.Node[queueEntry]) bool { return n.Item.message.serial > a.message.serial }
	for front, back := l.Head, l.Tail; back != nil; front, back = front.Next, back.Prev {
		if !later(back) {
			return back.Next
		}
		if later(front) {
			return front
		}
	}
	return nil
}

func (x *index) entryFor(a *queueEntry) *indexEntry {
	e := entryPool.Get().(*indexEntry)
	e.Item, e.index, e.next = a, x, a.entries
	a.entries = e
	return e
}

// find returns the oldest message that matches.
func (q *unexpectedQueue) find(tag, ignore uint64) *message {
	depth := 0
	for n := q.order.Head; n != nil; n = n.Next {
		if m := n.Item.message; (m.tag^tag)&^ignore == 0 {
			return m
		}
		depth++
		if depth != scanDepth {
			continue
		}
		if x := q.index(ignore); x != nil {
			if a := x.buckets.First(tag &^ ignore); a != nil {
				return a.message
			}
			return nil
		}
	}
	return nil
}

// index returns the mask's index, up to date, or nil if there are too many.
func (q *unexpectedQueue) index(ignore uint64) *index {
	var x, unused *index
	for _, have := range q.indexes {
		if have.ignore == ignore {
			x = have
		} else if have.lastIndexed == nil {
			unused = have
		}
	}
	switch {
	case x != nil:
	case unused != nil:
		x, unused.ignore = unused, ignore
	case len(q.indexes) < maxIndexes:
		x = &index{ignore: ignore}
		q.indexes = append(q.indexes, x)
	default:
		return nil
	}
	if x.buckets == nil {
		x.buckets = container.Table[uint64, queueEntry]{}
	}
	n := q.order.Head
	if x.lastIndexed != nil {
		n = x.lastIndexed.Next
	}
	for ; n != nil; n = n.Next {
		x.buckets.Push(n.Item.message.tag&^ignore, &x.entryFor(n.Item).Node)
		x.lastIndexed = n
	}
	x.grown = x.grown || len(x.buckets) > container.KeptEntries
	return x
}

func (q *unexpectedQueue) remove(a *queueEntry) {
	for a.entries != nil {
		e, x := a.entries, a.entries.index
		x.buckets.Remove(a.message.tag&^x.ignore, &e.Node)
		if x.lastIndexed == &a.Node {
			x.lastIndexed = a.Prev
		}
		if x.grown && x.lastIndexed == nil {
			x.buckets, x.grown = nil, false
		}
		a.entries, *e = e.next, indexEntry{}
		entryPool.Put(e)
	}
	q.order.Remove(&a.Node)
}
