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

// cmChannel carries the control messages with -R or -z, as sends on an RC connection of their own. With -R the
// test uses the device that this connection is on.
type cmChannel struct {
	*connManager
	device *ibverbs.Device
	port   int
	gid    [16]byte

	cq      ibverbs.CQ
	qp      ibverbs.QP
	pages   []byte
	buffers *cmBuffers
	memory  ibverbs.MR

	sender, receiver ibverbs.Caller
	sent             chan ibverbs.Status // receive polls the completion queue, and passes the status of each send here.

	receiving sync.Mutex
	closed    atomic.Bool
	ended     chan struct{}
}

// cmBuffers is the channel's registered memory. Each array of two is indexed by outgoing and incoming.
type cmBuffers struct {
	scratch    [2][2]uintptr
	sges       [2]ibverbs.SGE
	bytes      [2][maxMessage]byte
	send       ibverbs.SendWR
	receive    ibverbs.RecvWR
	completion [1]ibverbs.Completion
}

const outgoing, incoming = 0, 1

// openCMChannel connects to the peer. A server calls waiting once it is listening.
func openCMChannel(ctx context.Context, s *Settings, waiting func()) (*cmChannel, error) {
	m, err := newManager(ctx, s, ibverbs.RC)
	if err != nil {
		return nil, err
	}
	c := &cmChannel{connManager: m, sent: make(chan ibverbs.Status, 1), ended: make(chan struct{})}
	if s.client() {
		_, err = m.dial(c.createQP)
	} else if err = m.listen(1); err == nil {
		waiting()
		err = m.accept(0, c.createQP)
		m.stopListening()
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *cmChannel) createQP(id rdmacm.ID) (none rdmacm.ConnParam, err error) {
	c.free() // An earlier attempt may have left resources.
	var handle uintptr
	handle, c.port, c.gid = id.LocalDevice()
	c.device, err = ibverbs.Adopt(handle)
	if err != nil {
		return none, err
	}
	const size = 4096
	c.pages, err = sys.MapPrivate(size)
	if err != nil {
		return none, err
	}
	b := ffi.Place[cmBuffers](c.pages)
	c.buffers, c.sender, c.receiver = b, c.device.Caller(&b.scratch[outgoing]), c.device.Caller(&b.scratch[incoming])
	c.memory, err = c.device.Register(ffi.Address(b), size, uint64(ffi.Address(b)), ibverbs.LocalWrite)
	if err != nil {
		return none, ibverbs.Explain(err, "the control connection", size)
	}
	for i := range b.sges {
		b.sges[i] = ibverbs.SGE{Address: ffi.Address(&b.bytes[i]), Len: maxMessage, Key: c.memory.LKey}
	}
	b.send = ibverbs.SendWR{
		ID: outgoing, Pieces: ffi.Address(&b.sges[outgoing]), Count: 1,
		Opcode: ibverbs.OpSend, Flags: ibverbs.Signalled,
	}
	b.receive = ibverbs.RecvWR{ID: incoming, Pieces: ffi.Address(&b.sges[incoming]), Count: 1}
	c.cq, err = c.device.NewCQ(4)
	if err != nil {
		return none, err
	}
	c.qp, err = id.NewQP(c.device, ibverbs.QPConfig{CQ: c.cq, Sends: 1, Receives: 1})
	if err != nil {
		return none, err
	}
	return none, c.receiver.PostRecv(c.qp, &b.receive)
}

func (c *cmChannel) send(message []byte, timeout time.Duration) error {
	c.buffers.sges[outgoing].Len = uint32(copy(c.buffers.bytes[outgoing][:], message))
	if err := c.sender.PostSend(c.qp, &c.buffers.send); err != nil {
		return err
	}
	select {
	case status := <-c.sent:
		if status != 0 {
			return fmt.Errorf("%w: %v", errGone, status)
		}
	case <-c.ended: // The peer may have got the message. If it matters, the next exchange fails.
	case <-c.ctx.Done():
		return ErrInterrupted
	case <-time.After(timeout):
		return fmt.Errorf("the peer took no message for %v (--timeout)", timeout)
	}
	return nil
}

func (c *cmChannel) receive(into []byte) (n int, err error) {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	n, err = c.await(into)
	if err != nil {
		close(c.ended)
	}
	return n, err
}

func (c *cmChannel) await(into []byte) (int, error) {
	for over := false; !c.closed.Load(); {
		c.receiver.TakeEvent(c.cq.Channel)
		if err := c.receiver.ReqNotifyCQ(c.cq); err != nil {
			return 0, err
		}
		found, err := c.receiver.PollCQ(c.cq, c.buffers.completion[:])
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
			default: // send has stopped waiting.
			}
		case found[0].Status != 0:
			return 0, fmt.Errorf("%v", found[0].Status)
		default:
			n := copy(into, c.buffers.bytes[incoming][:min(found[0].Len, maxMessage)])
			return n, c.receiver.PostRecv(c.qp, &c.buffers.receive)
		}
	}
	return 0, io.EOF
}

func (c *cmChannel) finish() { c.disconnect() }

// close closes the device too, so everything else on the device must have been freed first.
func (c *cmChannel) close() {
	c.closed.Store(true)
	c.receiving.Lock()
	defer c.receiving.Unlock()
	for _, id := range c.ids {
		id.CloseQP()
	}
	c.free()
	c.connManager.close()
}

func (c *cmChannel) free() {
	if c.device == nil {
		return
	}
	c.cq.Close()
	c.memory.Close()
	if c.pages != nil {
		sys.Unmap(c.pages)
	}
	c.device.Close()
	c.device, c.cq, c.memory, c.pages = nil, ibverbs.CQ{}, ibverbs.MR{}, nil
}
