package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
)

// A call says what a collective call is, so that ranks which differ find out: its kind in the top
// 4 bits, its root in the next 19, and its size in the rest. It is the tag of the call's messages.
// In every step a rank sends to one that is a power of two above it, so all kinds share their links.
type call uint64

const (
	callBarrier call = (iota + 1) << 60
	callBroadcast
	callAllGather
	callAllocate

	kindMask  call = 15 << 60
	rootShift      = 41
	sizeMask       = 1<<rootShift - 1
)

func (c call) String() string {
	switch size := uint64(c & sizeMask); c & kindMask {
	case callBarrier:
		return "a barrier"
	case callBroadcast:
		return fmt.Sprintf("a broadcast of %d bytes from rank %d", size, uint64(c&^kindMask>>rootShift))
	case callAllGather:
		return fmt.Sprintf("an all-gather of %d bytes", size)
	case callAllocate:
		return fmt.Sprintf("an allocation of %d bytes", size)
	default:
		return "a call of an unknown kind"
	}
}

func (c call) of(size int) call { return c | call(size)&sizeMask }

// Barrier returns when every rank has called it. It begins with Job.Flush, so all that any rank did
// to a symmetric region before its call has then taken effect. It does not flush the program's
// own endpoints.
//
// If the context ends first, the job fails. After a deadline, the call takes up to 3 s more to
// learn which ranks were late. That holds for every collective call. One that refuses its
// arguments has not begun, and leaves the job as it was.
func (j *Job) Barrier(ctx context.Context) error {
	return j.collective(ctx, "barrier", callBarrier, func(s steps) error {
		if rank, err := j.written.flush(s.ctx); err != nil {
			return blame(rank, err)
		}
		return s.meet()
	})
}

// meet returns when every rank has begun it.
func (s steps) meet() error {
	for distance := 1; distance < s.job.size; distance *= 2 {
		err := s.exchange(distance, weft.Buffer{}, weft.Buffer{})
		if err != nil {
			return err
		}
	}
	return nil
}

// Broadcast copies the root's buf into every other rank's, which must be of the same length.
// It may return before the others have called it. If it fails, their buf holds nothing of use.
func (j *Job) Broadcast(ctx context.Context, root int, buf weft.Buffer) error {
	if err := j.checkRank(root); err != nil {
		return fmt.Errorf("cluster: broadcast: %w", err)
	}
	return j.collective(ctx, "broadcast", callBroadcast.of(buf.Len())|call(root)<<rootShift, func(s steps) error {
		// A binomial tree, in which a rank's parent is its lowest bit away.
		place := (j.rank - root + j.size) % j.size
		distance := 1 << bits.Len(uint(j.size-1))
		if place != 0 {
			distance = place & -place
			if err := s.receive(distance, buf, nil); err != nil {
				return err
			}
		}
		for distance /= 2; distance > 0; distance /= 2 {
			if place+distance < j.size {
				if err := s.send(distance, buf); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// AllGather takes buf as Size parts of equal length, of which the one at this rank's place is
// filled in. It fills the rest with the other ranks' parts. buf is one slice, or memory from
// package cuda. If it fails, the other parts hold nothing of use.
func (j *Job) AllGather(ctx context.Context, buf weft.Buffer) error {
	switch b := mem.Buffer(buf); {
	case buf.Len()%j.size != 0:
		return fmt.Errorf("cluster: all-gather: %d bytes cannot be cut into %d equal parts", buf.Len(), j.size)
	case !b.IsFlat() && !b.IsCUDA():
		return errors.New("cluster: all-gather: the buffer is a Vector, and must be in one piece")
	}
	return j.collective(ctx, "all-gather", callAllGather.of(buf.Len()), func(s steps) error { return s.gather(buf) })
}

// gather is Bruck's algorithm in place. Before the step of a distance, a rank has that many
// parts, which end with its own. They may wrap around the buffer, and then go as two messages.
func (s steps) gather(buf weft.Buffer) error {
	size, part := s.job.size, buf.Len()/s.job.size
	endingAt := func(rank, count int) (low, high weft.Buffer) {
		end := (rank+size)%size + 1
		wrapped := max(count-end, 0)
		return cut(buf, (end-count+wrapped)*part, (count-wrapped)*part), cut(buf, (size-wrapped)*part, wrapped*part)
	}
	for distance := 1; distance < size; distance *= 2 {
		count := min(distance, size-distance)
		out, outRest := endingAt(s.job.rank, count)
		in, inRest := endingAt(s.job.rank-distance, count)
		err := s.exchange(distance, out, in)
		switch {
		case err != nil:
		case outRest.Len() > 0 && inRest.Len() > 0:
			err = s.exchange(distance, outRest, inRest)
		case outRest.Len() > 0:
			err = s.send(distance, outRest)
		case inRest.Len() > 0:
			err = s.receive(distance, inRest, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func cut(buf weft.Buffer, offset, n int) weft.Buffer {
	return weft.Buffer(mem.Buffer(buf).Cut(offset, n))
}

// collective runs the steps of a call, whose errors are *RankError. Even a call whose context has
// already ended fails the job, or the rank's next would be taken for it.
func (j *Job) collective(ctx context.Context, name string, c call, run func(steps) error) error {
	select {
	case j.turn <- struct{}{}:
	default:
		select {
		case j.turn <- struct{}{}:
		case <-ctx.Done():
			err := fmt.Errorf("another goroutine's call is in the way: %w", ctx.Err())
			return failed(name, j.giveUp(ctx, blame(j.rank, err)))
		}
	}
	defer func() { <-j.turn }()
	return failed(name, j.inTurn(ctx, c, run))
}

func (j *Job) inTurn(ctx context.Context, c call, run func(steps) error) error {
	if j.closed.Load() {
		return net.ErrClosed
	}
	if err := j.line.enter(c); err != nil {
		return err
	}
	defer j.line.inside.Store(false)
	watched, stop := either(ctx, j.line.calling)
	defer stop()
	err := run(steps{j, watched, c})
	if e, ok := errors.AsType[*RankError](err); ok {
		return j.giveUp(ctx, e)
	}
	return err
}

// steps are those of one collective call. Each is with the rank that is some distance away.
type steps struct {
	job  *Job
	ctx  context.Context
	call call
}

func (s steps) above(distance int) int { return (s.job.rank + distance) % s.job.size }
func (s steps) below(distance int) int { return (s.job.rank - distance + s.job.size) % s.job.size }

func (s steps) send(distance int, buf weft.Buffer) error {
	l, err := s.job.own.connect(s.ctx, s.above(distance), collectiveLane)
	if err == nil {
		err = l.Send(s.ctx, weft.Tag(s.call), buf)
	}
	if err != nil {
		return blame(s.above(distance), err)
	}
	return nil
}

// receive runs meanwhile, if that is not nil, while the receive is posted.
func (s steps) receive(distance int, buf weft.Buffer, meanwhile func() error) error {
	rank, ctx := s.below(distance), s.ctx
	l, err := s.job.own.connect(ctx, rank, collectiveLane)
	if err == nil {
		err = l.post(buf)
	}
	if err != nil {
		return blame(rank, err)
	}
	var other error
	if meanwhile != nil {
		other = meanwhile()
		if other != nil {
			var cancel context.CancelFunc
			ctx, cancel = context.WithCancel(ctx)
			cancel()
		}
	}
	st, err := l.wait(ctx)
	switch {
	case (err == nil || errors.Is(err, weft.ErrTruncated)) && (call(st.Tag) != s.call || st.Len != buf.Len()):
		err = fmt.Errorf("%s is in %v, and this rank in %v", s.job.line.name(rank), call(st.Tag), s.call)
	case err == nil:
		return other
	default:
		err = fmt.Errorf("waiting for %s: %w", s.job.line.name(rank), err)
	}
	return cmp.Or(other, error(blame(rank, err)))
}

// exchange sends to the rank above, and receives from the one below. It connects upward first,
// which mostly gives the one below the time to do so, and spares a second dial.
func (s steps) exchange(distance int, out, in weft.Buffer) error {
	if _, err := s.job.own.connect(s.ctx, s.above(distance), collectiveLane); err != nil {
		return blame(s.above(distance), err)
	}
	return s.receive(distance, in, func() error { return s.send(distance, out) })
}
