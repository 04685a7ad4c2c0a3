package faults

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft"
)

// flow is one kind of traffic in one direction, as a series of steps. No
// operation has a deadline, so only Weft can end one whose peer is gone.
type flow int

const (
	orderedFlow flow = iota
	anyPeerFlow
	activeFlow
	streamFlow
	accessFlow // This flow is to the allocated region, and the next is to the registered one.
	_
	signalFlow // This is two flows as well.
	_
	flows
)

var flowNames = [flows]string{
	"tagged messages", "messages for any-peer receives", "active messages", "byte stream",
	"accesses to allocated memory", "accesses to registered memory",
	"signals to allocated memory", "signals to registered memory",
}

// The parts of a region.
const (
	counterWord = 0  // It counts the steps of the peer's accessFlow.
	swapWord    = 8  // It counts them too, in 4 bytes.
	signalWord  = 16 // It counts the steps of the peer's signalFlow.
	ackWord     = 24 // It counts the steps of this side's signalFlow that the peer has checked.
	signalArea  = 64
	accessArea  = signalArea + maxPiece
	regionSize  = accessArea + maxPiece
)

// sendWindow is how many ordered messages are under way at once.
const sendWindow = 4

var background = context.Background()

// runSenders returns when every sender has stopped or failed.
func (c *conversation) runSenders() {
	var window [sendWindow]weft.Request
	var reply guarded
	var read [2]guarded
	var senders sync.WaitGroup
	for f, step := range [flows]func(n uint64, p []byte) error{
		func(n uint64, p []byte) error { return c.sendOrdered(n, p, &window[n%sendWindow]) },
		func(n uint64, p []byte) error { return c.ep.Send(background, tagAnyPeer|weft.Tag(n), weft.Bytes(p)) },
		func(n uint64, p []byte) error { return c.sendActive(n, p, &reply) },
		func(_ uint64, p []byte) error { _, err := c.ep.Conn().Write(p); return err },
		func(n uint64, p []byte) error { return c.access(0, n, p, &read[0]) },
		func(n uint64, p []byte) error { return c.access(1, n, p, &read[1]) },
		func(n uint64, p []byte) error { return c.signal(0, n, p) },
		func(n uint64, p []byte) error { return c.signal(1, n, p) },
	} {
		senders.Go(func() {
			for n := uint64(0); c.awaitNextStep(); n++ {
				if err := step(n, piece(c.peer.Seed, flow(f), n)); err != nil {
					c.note(err)
					return
				}
				c.sent[f].Add(1)
			}
		})
	}
	senders.Wait()
	for i := range window {
		c.note(weft.WaitAll(background, &window[i]))
	}
}

// awaitNextStep waits for a sender's next step. In a conversation that is broken there
// is no pause, so that each sender meets the failure for itself.
func (c *conversation) awaitNextStep() bool {
	if c.Pause > 0 {
		select {
		case <-time.After(c.Pause):
		case <-c.stopping:
		case <-c.broken:
		}
	}
	c.trafficNode.gate.RLock()
	defer c.trafficNode.gate.RUnlock()
	return !isClosed(c.stopping)
}

// startReceivers starts the receivers of one endpoint. The trafficNode runs those that all peers share.
func (c *conversation) startReceivers() {
	for f, step := range map[flow]func(n uint64, want []byte, buf *guarded) error{
		orderedFlow:    c.receiveOrdered,
		streamFlow:     c.readStream,
		signalFlow:     func(n uint64, want []byte, _ *guarded) error { return c.awaitSignal(0, n, want) },
		signalFlow + 1: func(n uint64, want []byte, _ *guarded) error { return c.awaitSignal(1, n, want) },
	} {
		c.spawn(func() error {
			var buf guarded
			for n := uint64(0); ; n++ {
				if err := step(n, piece(c.Seed, f, n), &buf); err != nil {
					return err
				}
				c.arrived[f].Add(1)
			}
		})
	}
}

func (c *conversation) sendOrdered(n uint64, p []byte, r *weft.Request) error {
	if err := weft.WaitAll(background, r); err != nil {
		return err
	}
	switch n % 7 {
	case 0:
		return c.ep.StartSendSync(r, tagOrdered, weft.Bytes(p))
	case 1:
		return c.ep.StartSend(r, tagOrdered, weft.Vector(p[:len(p)/3], p[len(p)/3:]))
	}
	return c.ep.StartSend(r, tagOrdered, weft.Bytes(p))
}

func (c *conversation) receiveOrdered(n uint64, want []byte, buf *guarded) error {
	st, err := c.ep.Recv(background, tagOrdered, weft.Bytes(buf.lend(len(want)+1)))
	buf.check()
	if err == nil {
		c.same(buf.lent[:st.Len], want, orderedFlow, n)
	}
	return err
}

// takeAnyPeer takes step n from the receive that was posted at place. Receives
// complete in any order, but match in that of their posting.
func (c *conversation) takeAnyPeer(place, n uint64, got []byte) {
	c.same(got, piece(c.Seed, anyPeerFlow, n), anyPeerFlow, n)
	last := &c.lastAnyPeer
	c.require(last.place == 0 || n != last.n && (n > last.n) == (place > last.place), anyPeerFlow, n, "it is out of order")
	last.place, last.n = place, n
	c.arrived[anyPeerFlow].Add(1)
}

// answer is the reply to step n of activeFlow, by the seed of the side that replies.
func answer(seed, n uint64) []byte { return piece(^seed, activeFlow, n) }

func (c *conversation) sendActive(n uint64, p []byte, reply *guarded) error {
	header := binary.LittleEndian.AppendUint64(nil, n)
	if n%3 != 0 {
		return c.ep.SendActive(background, activeID, header, weft.Bytes(p))
	}
	want := answer(c.peer.Seed, n)
	size, err := c.ep.Call(background, activeID, header, weft.Bytes(p), weft.Bytes(reply.lend(len(want))))
	reply.check()
	if err == nil {
		c.same(reply.lent[:size], want, activeFlow, n)
	}
	return err
}

// takeActive runs in the handler that all peers share, so it waits for none of them.
func (c *conversation) takeActive(n uint64, m weft.Message) {
	c.require(n == c.nextActive, activeFlow, n, "it is out of order")
	c.nextActive++
	want, size := piece(c.Seed, activeFlow, n), m.Len()
	var buf guarded
	var fetch weft.Request
	if err := m.StartFetch(&fetch, weft.Bytes(buf.lend(len(want)))); err != nil {
		c.note(err)
		return
	}
	c.spawn(func() error {
		_, err := fetch.Wait(background)
		buf.check()
		if err != nil {
			return err
		}
		c.same(buf.lent[:size], want, activeFlow, n)
		c.arrived[activeFlow].Add(1)
		if !m.IsCall() {
			return nil
		}
		return m.Reply(background, weft.Bytes(answer(c.Seed, n)))
	})
}

func (c *conversation) readStream(n uint64, want []byte, buf *guarded) error {
	size, err := io.ReadFull(c.ep.Conn(), buf.lend(len(want)))
	buf.check()
	c.same(buf.lent[:size], want[:size], streamFlow, n)
	return err
}

// access writes p to the peer's region and reads it back, whole or in blocks, and
// then counts the step there.
func (c *conversation) access(region int, n uint64, p []byte, buf *guarded) error {
	remote, f := c.remotes[region], accessFlow+flow(region)
	at, got := regionSize-len(p), buf.lend(len(p))
	order := []func(context.Context) error{c.ep.Fence, c.ep.Flush, remote.Flush}[n%3]
	var err error
	if n&1 == 0 {
		err = remote.Put(background, at, weft.Bytes(p))
	} else {
		err = remote.PutBatch(background, blocks(at, p, 1500))
	}
	if err == nil {
		err = order(background)
	}
	if err == nil && n&2 == 0 {
		err = remote.Get(background, at, weft.Bytes(got))
	} else if err == nil {
		err = remote.GetBatch(background, blocks(at, got, 4096))
	}
	buf.check()
	if err != nil {
		return err
	}
	c.same(got, p, f, n)
	for word, a := range map[int]weft.Atomic{
		counterWord: {Op: weft.AtomicAdd, Value: 1},
		swapWord:    {Op: weft.AtomicCompareSwap, Size: 4, Compare: n, Value: n + 1},
	} {
		old, err := remote.FetchAtomic(background, word, a)
		if err != nil {
			return err
		}
		c.require(old == n, f, n, "an atomic operation was lost or repeated")
	}
	return nil
}

// blocks cuts p, which belongs at an offset, and lists the last block first.
func blocks(offset int, p []byte, size int) (list []weft.Block) {
	for block := range slices.Chunk(p, size) {
		list = append(list, weft.Block{Offset: offset, Buffer: weft.Bytes(block)})
		offset += len(block)
	}
	slices.Reverse(list)
	return list
}

// signal puts p with a signal, and waits until the peer has checked it.
func (c *conversation) signal(region int, n uint64, p []byte) error {
	increment := weft.Signal{Offset: signalWord, Value: 1, Add: true}
	if err := c.remotes[region].PutSignal(background, signalArea, weft.Bytes(p), increment); err != nil {
		return err
	}
	return c.awaitStep(region, ackWord, n)
}

func (c *conversation) awaitSignal(region int, n uint64, want []byte) error {
	if err := c.awaitStep(region, signalWord, n); err != nil {
		return err
	}
	c.same(c.regions[region].Bytes()[signalArea:][:len(want)], want, signalFlow+flow(region), n)
	return c.remotes[region].Atomic(background, ackWord, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
}

func (c *conversation) awaitStep(region, word int, n uint64) error {
	steps, err := c.regions[region].WaitUntil(background, word, weft.Condition{Is: weft.Greater, Value: n, From: c.ep})
	c.require(err != nil || steps == n+1, signalFlow+flow(region), n, "a signal was repeated")
	return err
}
