package loops

import (
	"bufio"
	"context"
	"io"
	"math"
	"net"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft"
)

// byteStream runs the tests of a net.Conn.
type byteStream struct {
	*worker
	conn    net.Conn
	arrived *bufio.Reader // Reads go through this buffer if AsArrived is set.
	written int64         // This counts the messages of all rounds.
}

// arrivedBytes is the most that one read takes if AsArrived is set.
const arrivedBytes = 256 << 10

func openBytes(w *worker) loop {
	s := &byteStream{worker: w, conn: w.ep.Conn()}
	if w.AsArrived {
		s.arrived = bufio.NewReaderSize(s.conn, arrivedBytes)
	}
	return s
}

func (*byteStream) protocol() string { return "stream" }

// interruptOn makes the end of ctx fail the reads and writes, until the returned function is called.
func (s *byteStream) interruptOn(ctx context.Context) (stop func() bool) {
	// SetDeadline fails only if the connection is closed already.
	return context.AfterFunc(ctx, func() { _ = s.conn.SetDeadline(time.Unix(1, 0)) })
}

func (s *byteStream) write(context.Context, *weft.Request, int) error {
	buf := s.bufs[0]
	s.written++
	if s.Verify {
		s.out.fill(buf.host)
		buf.scatter(0, s.Size)
	}
	if buf.pieces != nil {
		return eachPiece(buf, s.conn.Write)
	}
	_, err := s.conn.Write(buf.host)
	return err
}

// eachPiece reads or writes a vector one piece at a time, since a net.Conn takes no list.
func eachPiece(buf *buffer, move func([]byte) (int, error)) (err error) {
	for i := 0; i < len(buf.pieces) && err == nil; i++ {
		_, err = move(buf.pieces[i])
	}
	return err
}

func (s *byteStream) read() (err error) {
	buf := s.bufs[len(s.bufs)-1]
	switch {
	case s.arrived == nil && buf.pieces == nil:
		_, err = io.ReadFull(s.conn, buf.host)
	case s.arrived == nil:
		err = eachPiece(buf, func(p []byte) (int, error) { return io.ReadFull(s.conn, p) })
	case s.Verify:
		_, err = io.ReadFull(s.arrived, buf.host)
	default:
		_, err = s.arrived.Discard(s.Size)
	}
	if err != nil {
		return err
	}
	return s.check(s.Size, buf)
}

func (s *byteStream) round(ctx context.Context, m *meter) error {
	defer s.interruptOn(ctx)()
	if !s.Spec.PingPong {
		if err := s.runWindow(ctx, m, math.MaxInt64, s.write); err != nil {
			return err
		}
		return s.confirm(ctx, s.written)
	}
	for ; m.more(); m.iterations++ {
		if err := s.write(ctx, nil, 0); err != nil {
			return err
		}
		m.lap()
		if err := s.read(); err != nil {
			return err
		}
	}
	return nil
}

func (s *byteStream) serve(ctx context.Context) error {
	defer s.interruptOn(ctx)()
	if !s.Spec.PingPong {
		return s.sink(ctx)
	}
	for {
		if err := s.read(); err != nil {
			return err
		}
		if err := s.write(ctx, nil, 0); err != nil {
			return err
		}
	}
}

// sink reads the stream. A second goroutine confirms each round when all of it has been read.
func (s *byteStream) sink(ctx context.Context) error {
	var read, goal atomic.Int64
	reached, answered := make(chan struct{}, 1), make(chan struct{})
	ctx, cancel := context.WithCancel(ctx)
	defer func() { cancel(); <-answered }()
	go func() {
		defer close(answered)
		// An error that ends this goroutine also fails the reads, which report it.
		_ = s.serveConfirms(ctx, func(count int64) (int64, error) {
			for goal.Store(count); read.Load() < count && ctx.Err() == nil; {
				select {
				case <-reached:
				case <-ctx.Done():
				}
			}
			return read.Load(), ctx.Err()
		})
	}()
	for {
		if err := s.read(); err != nil {
			return err
		}
		if read.Add(1) == goal.Load() {
			select {
			case reached <- struct{}{}:
			default:
			}
		}
	}
}
