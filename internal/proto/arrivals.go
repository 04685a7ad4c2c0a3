package proto

import (
	"math/bits"
	"sync"
)

// maxIndexes is how many distinct masks one queue indexes, since each costs
// memory for every message. A search under a further mask walks the queue.
const maxIndexes = 16

// message is one that has arrived, or been announced, before its receive.
type message struct {
	conn      *Conn
	tag       uint64
	size      int
	id        uint64 // 0 if the sender waits for nothing
	serial    uint64 // its place among the node's messages, by arrival
	announced bool   // the bytes are still with the sender
	hidden    bool   // it is not in the node's queue
	data      []byte

	inConn, inNode arrival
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
		m.inConn.item, m.inNode.item = &m.inConn, &m.inNode
		m.inConn.message, m.inNode.message = m, m
	}
	m.data = m.data[:size]
	return m
}

// supply makes an announced message an eager one.
func (m *message) supply(payload []byte) {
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
		delete(m.conn.waiting, m.id)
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

func (m *message) free() {
	m.conn, m.hidden, m.rendezvous = nil, false, rendezvous{}
	messagePools[poolFor(cap(m.data))].Put(m)
}

// arrival is a message's place in one queue.
type arrival struct {
	node[arrival]
	message *message
	entries *entry
}

// entry is an arrival's place in one index.
type entry struct {
	node[arrival]
	index *index
	next  *entry // of the same arrival
}

var entryPool = sync.Pool{New: func() any { return new(entry) }}

// index sorts a queue by the bits of the tag that one mask keeps.
type index struct {
	ignore  uint64
	buckets table[uint64, arrival]
	filed   *node[arrival] // the last arrival in buckets
	grown   bool
}

// arrivals is a queue of messages, searched by a receive's tag and mask. An
// index is made at the first deep search under its mask, and catches up at
// each later one, so a search takes constant time on average.
type arrivals struct {
	order   list[arrival]
	indexes []*index
}

func (q *arrivals) add(a *arrival) { q.order.push(&a.node) }

// insert puts a message back in its place, by its serial.
func (q *arrivals) insert(a *arrival) {
	q.order.insertBefore(&a.node, firstAfter(q.order, a))
	for _, x := range q.indexes {
		if x.filed != nil && x.filed.item.message.serial > a.message.serial {
			key := a.message.tag &^ x.ignore
			bucket := x.buckets[key]
			bucket.insertBefore(&x.entryFor(a).node, firstAfter(bucket, a))
			x.buckets[key] = bucket
		}
	}
}

// firstAfter returns the first node of l that arrived after a, or nil.
func firstAfter(l list[arrival], a *arrival) *node[arrival] {
	n := l.head
	for n != nil && n.item.message.serial < a.message.serial {
		n = n.next
	}
	return n
}

func (x *index) entryFor(a *arrival) *entry {
	e := entryPool.Get().(*entry)
	e.item, e.index, e.next = a, x, a.entries
	a.entries = e
	return e
}

// find returns the oldest message that matches.
func (q *arrivals) find(tag, ignore uint64) *message {
	depth := 0
	for n := q.order.head; n != nil; n = n.next {
		if m := n.item.message; (m.tag^tag)&^ignore == 0 {
			return m
		}
		depth++
		if depth != scanDepth {
			continue
		}
		if x := q.index(ignore); x != nil {
			if a := x.buckets.first(tag &^ ignore); a != nil {
				return a.message
			}
			return nil
		}
	}
	return nil
}

// index returns the mask's index, up to date, or nil if there are too many.
func (q *arrivals) index(ignore uint64) *index {
	var x, unused *index
	for _, have := range q.indexes {
		if have.ignore == ignore {
			x = have
		} else if have.filed == nil {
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
		x.buckets = table[uint64, arrival]{}
	}
	n := q.order.head
	if x.filed != nil {
		n = x.filed.next
	}
	for ; n != nil; n = n.next {
		x.buckets.push(n.item.message.tag&^ignore, &x.entryFor(n.item).node)
		x.filed = n
	}
	x.grown = x.grown || len(x.buckets) > keptEntries
	return x
}

func (q *arrivals) remove(a *arrival) {
	for a.entries != nil {
		e, x := a.entries, a.entries.index
		x.buckets.remove(a.message.tag&^x.ignore, &e.node)
		if x.filed == &a.node {
			x.filed = a.prev
		}
		if x.grown && x.filed == nil {
			x.buckets, x.grown = nil, false
		}
		a.entries, *e = e.next, entry{}
		entryPool.Put(e)
	}
	q.order.remove(&a.node)
}
