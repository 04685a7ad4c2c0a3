package perf

import (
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
	*lane
	conn    net.Conn
	written int64 // messages, in all rounds
}

func openBytes(_ context.Context, l *lane) (loop, error) {
	return &byteStream{lane: l, conn: l.ep.Conn()}, nil
}

func (*byteStream) protocol() string { return "stream" }

// heed has ctx end the reads and writes, until the returned function is called.
func (s *byteStream) heed(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = s.conn.SetDeadline(time.Unix(1, 0)) }) // it fails once closed
}

func (s *byteStream) write(context.Context, *weft.Request, int) error {
	if s.written++; s.Verify {
		s.out.fill(s.bufs[0].host)
	}
	_, err := s.conn.Write(s.bufs[0].host)
	return err
}

func (s *byteStream) read() error {
	buf := s.bufs[len(s.bufs)-1]
	n, err := io.ReadFull(s.conn, buf.host)
	if err != nil {
		return err
	}
	return s.check(n, buf)
}

func (s *byteStream) round(ctx context.Context, m *meter) error {
	defer s.heed(ctx)()
	if !s.test.pingPong {
		if err := s.flow(ctx, m, math.MaxInt64, s.write); err != nil {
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
	defer s.heed(ctx)()
	if !s.test.pingPong {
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

// sink reads, while a second goroutine confirms each round once that has all been read.
func (s *byteStream) sink(ctx context.Context) error {
	var read, goal atomic.Int64
	reached, answered := make(chan struct{}, 1), make(chan struct{})
	ctx, cancel := context.WithCancel(ctx)
	defer func() { cancel(); <-answered }()
	go func() {
		defer close(answered)
		// What fails this fails the reads too.
		_ = s.answer(ctx, func(count int64) (int64, error) {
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
