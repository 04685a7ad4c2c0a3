package stripe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// stripe is one connection of a set. It carries each part in Data frames, whose A is the transfer's serial
// and whose B is the offset in the transfer. A Withdraw frame in place of those refuses the part.
type stripe struct {
	set      *set
	index    int
	claimed  bool              // A caller has been accepted as this stripe. The Mover's lock guards it.
	accepted chan *net.TCPConn // It passes that caller on.
	work     chan struct{}     // It is signalled when there may be a part to send.

	heard       atomic.Bool // Bytes have come since the set's last check.
	quietChecks int         // This many checks have found it silent and owing a part. The Mover's lock guards it.

	// mu guards the rest. It is held whenever the link may touch a transfer's buffer, for one frame at a time.
	mu      sync.Mutex
	link    transport.Link // It is nil unless the stripe is connected.
	holding bool           // The link has yet to write its latest frame.
	sending *transfer      // The link may be reading this transfer's buffer.
	sink    sink

	// unread is set while the writer's own poll has left frames in the link. The writer must pass those on,
	// since the reader is woken only for bytes in the socket.
	unread bool
}

// run connects the stripe, and serves it until its set ends.
func (s *stripe) run() {
	conn, link, err := s.connect()
	if err != nil {
		s.set.fail(err)
		return
	}
	defer conn.Close()
	defer context.AfterFunc(s.set.life, func() { auth.Interrupt(conn) })()
	s.setLink(link)
	defer link.Close()
	defer s.setLink(nil)
	s.set.noteConnected()

	raw, _ := conn.SyscallConn() // That fails only for a closed connection.
	var writer sync.WaitGroup
	writer.Go(func() { s.write(raw) })
	s.read(raw)
	writer.Wait()
}

func (s *stripe) setLink(link transport.Link) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.link, s.sink.stripe = link, s
}

// outcome is what one step of a stripe has come to.
type outcome uint8

const (
	over    outcome = iota // The set has ended.
	moved                  // Another step is due.
	blocked                // The next step must wait for the socket.
	idle                   // There is nothing to send.
)

// read takes frames until the set ends.
func (s *stripe) read(raw syscall.RawConn) {
	debug.SetPanicOnFault(true)
	err := raw.Read(func(uintptr) bool { return s.repeat(s.receive) != blocked })
	if err != nil {
		s.set.fail(err)
	}
}

// write sends parts until the set ends.
func (s *stripe) write(raw syscall.RawConn) {
	debug.SetPanicOnFault(true)
	send := func(uintptr) bool { return s.repeat(s.send) != blocked }
	for {
		if err := raw.Write(send); err != nil {
			s.set.fail(err)
		}
		select {
		case <-s.work:
		case <-s.set.life.Done():
			return
		}
	}
}

// repeat takes steps for as long as they move, and returns the outcome of the last.
func (s *stripe) repeat(step func() (outcome, error)) outcome {
	for {
		if o := s.take(step); o != moved {
			return o
		}
		s.set.noteWork()
	}
}

// take runs a step under the lock. An error ends the set, and so does a buffer that the cipher faults on: the
// frames that take over then meet the same fault where the program can recover from it.
func (s *stripe) take(step func() (outcome, error)) outcome {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link == nil || s.set.life.Err() != nil {
		return over
	}
	defer func() {
		switch p := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			s.set.fail(fmt.Errorf("a buffer has a bad address, %#x", p.Addr()))
		default:
			panic(p)
		}
	}()
	o, err := step()
	if err != nil {
		s.set.fail(err)
		return over
	}
	return o
}

// receive is a step that polls the link once.
func (s *stripe) receive() (outcome, error) {
	found, err := s.link.Poll(&s.sink)
	s.sink.forget()
	if found {
		s.heard.Store(true)
	}
	switch {
	case s.sink.fault != nil:
		return over, s.sink.fault
	case errors.Is(err, transport.ErrGone):
		return over, errors.New("its connection was closed")
	case err != nil:
		return over, err
	case found || s.link.Arm(false) == 0:
		return moved, nil
	}
	return blocked, nil
}

// send is a step that posts one frame, or pushes the last.
func (s *stripe) send() (outcome, error) {
	if s.unread {
		_, err := s.pollForWriter()
		return moved, err
	}
	if s.holding {
		pushed := s.link.Push()
		s.holding = !pushed.Drained
		if pushed.Moved || pushed.Drained {
			return moved, nil
		}
		return s.pollForWriter()
	}
	t := s.set.nextSend(s.index)
	s.sending = t
	if t == nil {
		return idle, nil
	}
	p := &t.parts[s.index]
	if p.len() == 0 {
		s.set.finishPart(t, s.index, false)
		return moved, nil
	}
	h, n := wire.Header{Kind: wire.Withdraw, A: uint64(t.serial)}, p.len()
	var payload []byte
	if t.buf != nil {
		h.Kind, h.B, n = wire.Data, uint64(p.from), min(n, s.link.Caps().MaxData)
		payload = t.buf[p.from:][:n]
	}
	result := s.link.Post(h, payload)
	if result == transport.NoRoom {
		return s.pollForWriter()
	}
	p.from += n
	s.holding = result != transport.Sent
	return moved, nil
}

// pollForWriter is receive for a writer whose socket takes nothing. Only a poll tells a socket that has failed
// from one that is full.
func (s *stripe) pollForWriter() (outcome, error) {
	o, err := s.receive()
	s.unread = o == moved && s.link.Arm(false) == 0
	return o, err
}

// letGo returns when the stripe will not touch the buffer of t, which has left its set.
func (s *stripe) letGo(t *transfer) {
	s.take(func() (outcome, error) {
		if s.sending == t {
			s.sending = nil
			s.link.Reclaim()
		}
		return idle, nil
	})
}
