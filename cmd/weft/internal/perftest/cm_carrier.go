package perftest

import (
	"context"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/rdmacm"
)

// cmCarrier moves the control messages of -R, over a connection of their own. Its
// device is the run's.
type cmCarrier struct {
	*manager
	device *ibverbs.Device
	port   int
	gid    [16]byte

	cq     ibverbs.CQ
	qp     ibverbs.QP
	pages  []byte
	box    *mailbox
	memory ibverbs.Memory

	sender, receiver ibverbs.Caller
	sent             chan ibverbs.Status // receive sees the completions of sends too

	receiving sync.Mutex
	closed    atomic.Bool
	ended     chan struct{}
}

// mailbox is the carrier's registered memory. Each pair is for a send and a receive.
type mailbox struct {
	scratch    [2][2]uintptr
	pieces     [2]ibverbs.SGE
	bytes      [2][maxMessage]byte
	send       ibverbs.SendWR
	receive    ibverbs.RecvWR
	completion [1]ibverbs.Completion
}

const outgoing, incoming = 0, 1

// connectCM calls waiting once a server listens.
func connectCM(ctx context.Context, s *Settings, waiting func()) (*cmCarrier, error) {
	m, err := newManager(ctx, s, ibverbs.RC)
	if err != nil {
		return nil, err
	}
	c := &cmCarrier{manager: m, sent: make(chan ibverbs.Status, 1), ended: make(chan struct{})}
	if s.client() {
		_, err = m.dial(c.equip)
	} else if err = m.listen(1); err == nil {
		waiting()
		err = m.accept(0, c.equip)
		m.stopListening()
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *cmCarrier) equip(id rdmacm.ID) (none rdmacm.Terms, err error) {
	c.free() // what an earlier try has left
	var handle uintptr
	handle, c.port, c.gid = id.Place()
	c.device, err = ibverbs.Adopt(handle)
	if err != nil {
		return none, err
	}
	const size = 4096
	c.pages, err = sys.MapPrivate(size)
	if err != nil {
		return none, err
	}
	b := ffi.Place[mailbox](c.pages)
	c.box, c.sender, c.receiver = b, c.device.Caller(&b.scratch[outgoing]), c.device.Caller(&b.scratch[incoming])
	c.memory, err = c.device.Register(ffi.Address(b), size, uint64(ffi.Address(b)), ibverbs.LocalWrite)
	if err != nil {
		return none, ibverbs.Explain(err, "the control connection", size)
	}
	for i := range b.pieces {
		b.pieces[i] = ibverbs.SGE{Address: ffi.Address(&b.bytes[i]), Len: maxMessage, Key: c.memory.Key}
	}
	b.send = ibverbs.SendWR{ID: outgoing, Pieces: ffi.Address(&b.pieces[outgoing]), Count: 1, Opcode: ibverbs.OpSend, Flags: ibverbs.Signalled}
	b.receive = ibverbs.RecvWR{ID: incoming, Pieces: ffi.Address(&b.pieces[incoming]), Count: 1}
	c.cq, err = c.device.NewCQ(4)
	if err != nil {
		return none, err
	}
	c.qp, err = id.NewQP(c.device, ibverbs.Shape{CQ: c.cq, Sends: 1, Receives: 1})
	if err != nil {
		return none, err
	}
	return none, c.receiver.ReceiveOn(c.qp, &b.receive)
}

func (c *cmCarrier) send(message []byte, timeout time.Duration) error {
	c.box.pieces[outgoing].Len = uint32(copy(c.box.bytes[outgoing][:], message))
	if err := c.sender.Send(c.qp, &c.box.send); err != nil {
		return err
	}
	select {
	case status := <-c.sent:
		if status != 0 {
			return fmt.Errorf("%w: %v", errGone, status)
		}
	case <-c.ended: // the peer may have the message, and the next step says if it is needed
	case <-c.ctx.Done():
		return ErrInterrupted
	case <-time.After(timeout):
		return fmt.Errorf("the peer took no message for %v (--timeout)", timeout)
	}
	return nil
}

func (c *cmCarrier) receive(into []byte) (n int, err error) {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	n, err = c.await(into)
	if err != nil {
		close(c.ended)
	}
	return n, err
}

func (c *cmCarrier) await(into []byte) (int, error) {
	for over := false; !c.closed.Load(); {
		c.receiver.TakeNotice(&c.cq)
		if err := c.receiver.Notify(c.cq); err != nil {
			return 0, err
		}
		found, err := c.receiver.Poll(c.cq, c.box.completion[:])
		switch {
		case err != nil:
			return 0, err
		case len(found) == 0 && over:
			return 0, io.EOF
		case len(found) == 0:
			if e, err := c.events.Next(); err != nil {
				awaitReadable(c.cq.Fd, c.events.Fd)
			} else {
				over = e.Kind != rdmacm.Established
			}
		case found[0].ID == outgoing:
			select {
			case c.sent <- found[0].Status:
			default: // its sender has given up
			}
		case found[0].Status != 0:
			return 0, fmt.Errorf("%v", found[0].Status)
		default:
			n := copy(into, c.box.bytes[incoming][:min(found[0].Len, maxMessage)])
			return n, c.receiver.ReceiveOn(c.qp, &c.box.receive)
		}
	}
	return 0, io.EOF
}

func (c *cmCarrier) finish() { c.disconnect() }

// close follows that of everything else on the device.
func (c *cmCarrier) close() {
	c.closed.Store(true)
	c.receiving.Lock()
	defer c.receiving.Unlock()
	for _, id := range c.ids {
		id.CloseQP()
	}
	c.free()
	c.manager.close()
}

func (c *cmCarrier) free() {
	if c.device == nil {
		return
	}
	c.cq.Close()
	c.memory.Close()
	if c.pages != nil {
		sys.Unmap(c.pages)
	}
	c.device.Close()
	c.device, c.cq, c.memory, c.pages = nil, ibverbs.CQ{}, ibverbs.Memory{}, nil
}
