package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
)

// Barrier returns when every rank has called it. It begins with Job.Flush, so all that any rank did
// to a symmetric region before its call has then taken effect. It does not flush the program's
// own endpoints.
//
// If the context ends first, the job fails. After a deadline, the call takes up to 3 s more to
// learn which ranks were late. That holds for every collective call. One that refuses its
// arguments has not begun, and leaves the job as it was.
func (j *Job) Barrier(ctx context.Context) error {
	return j.collective(ctx, "barrier", control.Barrier, func(s steps) error {
		if rank, err := j.written.flush(s.ctx); err != nil {
			return blame(rank, err)
		}
		return s.barrier()
	})
}

// barrier is a dissemination barrier. It returns when every rank has begun it.
func (s steps) barrier() error {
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
	c := control.Broadcast.WithSize(buf.Len()).WithRoot(root)
	return j.collective(ctx, "broadcast", c, func(s steps) error {
		// The ranks form a binomial tree. The distance to a rank's parent is the lowest set bit of its place.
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
	gather := func(s steps) error { return s.gather(buf) }
	return j.collective(ctx, "all-gather", control.AllGather.WithSize(buf.Len()), gather)
}

// gather is Bruck's algorithm, in place. Before the step with distance d, a rank has d consecutive parts, of
// which its own is the last. They may wrap around the end of the buffer, and are then sent as two messages.
func (s steps) gather(buf weft.Buffer) error {
	size, part := s.job.size, buf.Len()/s.job.size
	endingAt := func(rank, count int) (low, high weft.Buffer) {
		end := (rank+size)%size + 1
		wrapped := max(count-end, 0)
		low = buf.Slice((end-count+wrapped)*part, end*part)
		high = buf.Slice((size-wrapped)*part, size*part)
		return low, high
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

// collective runs a collective call, after any that another goroutine has under way. A *control.Error from
// run fails the job. So does a context that has already ended, because the other ranks would otherwise take
// this rank's next call for this one.
func (j *Job) collective(ctx context.Context, name string, c control.Call, run func(steps) error) error {
	select {
	case j.callLock <- struct{}{}:
	default:
		select {
		case j.callLock <- struct{}{}:
		case <-ctx.Done():
			err := fmt.Errorf("another goroutine's call is in the way: %w", errs.Context(ctx))
			return failed(name, rankError(j.control.FailCall(ctx, blame(j.rank, err))))
		}
	}
	defer func() { <-j.callLock }()
	if j.closed.Load() {
		return failed(name, net.ErrClosed)
	}
	err := j.control.RunCall(ctx, c, func(watched context.Context) error { return run(steps{j, watched, c}) })
	return failed(name, rankError(err))
}

// steps sends and receives the messages of one collective call. It names a peer by its distance from this
// rank.
//
// In every step of every kind of call, a rank sends to one that is a power of two above it, so all kinds share
// the same connections.
type steps struct {
	job  *Job
	ctx  context.Context
	call control.Call
}

func (s steps) above(distance int) int { return (s.job.rank + distance) % s.job.size }
func (s steps) below(distance int) int { return (s.job.rank - distance + s.job.size) % s.job.size }

func (s steps) send(distance int, buf weft.Buffer) error {
	c, err := s.job.control.Internal.Connect(s.ctx, s.above(distance), peer.ForCollectives)
	if err == nil {
		err = c.Send(s.ctx, weft.Tag(s.call), buf)
	}
	if err != nil {
		return blame(s.above(distance), err)
	}
	return nil
}

// receive receives buf from the rank that is distance below. If meanwhile is not nil, it runs while the
// receive is posted.
func (s steps) receive(distance int, buf weft.Buffer, meanwhile func() error) error {
	rank, ctx := s.below(distance), s.ctx
	c, err := s.job.control.Internal.Connect(ctx, rank, peer.ForCollectives)
	if err == nil {
		err = c.Post(buf)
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
	st, err := c.Wait(ctx)
	got := control.Call(st.Tag)
	switch {
	case (err == nil || errors.Is(err, weft.ErrTruncated)) && (got != s.call || st.Len != buf.Len()):
		err = fmt.Errorf("%s is in %v, and this rank in %v", s.job.control.Name(rank), got, s.call)
	case err == nil:
		return other
	default:
		err = fmt.Errorf("waiting for %s: %w", s.job.control.Name(rank), err)
	}
	return cmp.Or(other, error(blame(rank, err)))
}

// exchange sends to the rank above, and receives from the one below. It connects upward first. That usually
// gives the rank below the time to do the same, which avoids two dials that cross.
func (s steps) exchange(distance int, out, in weft.Buffer) error {
	if _, err := s.job.control.Internal.Connect(s.ctx, s.above(distance), peer.ForCollectives); err != nil {
		return blame(s.above(distance), err)
	}
	return s.receive(distance, in, func() error { return s.send(distance, out) })
}
