package cluster_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

// withRegion runs f on each rank of a job on each path, with a region and between two barriers.
func withRegion(t *testing.T, ranks, size int, f func(context.Context, *cluster.Job, *cluster.Symmetric) error) {
	t.Helper()
	for _, path := range paths() {
		t.Run(path, func(t *testing.T) {
			ctx := patient(t)
			succeed(t, start(t, path, ranks), func(j *cluster.Job) error {
				s, err := j.Allocate(ctx, size)
				if err != nil {
					return err
				}
				if err := f(ctx, j, s); err != nil {
					return err
				}
				return errors.Join(j.Barrier(ctx), s.Close(), j.Close())
			})
		})
	}
}

// settled reads a rank's own region with Get, whose ordering the race detector can follow.
func settled(ctx context.Context, j *cluster.Job, s *cluster.Symmetric, offset, n int) ([]byte, error) {
	got := make([]byte, n)
	return got, s.Get(ctx, j.Rank(), offset, weft.Bytes(got))
}

// The puts go three ranks up, where no step of a barrier does, and are long enough to be under way.
func TestABarrierLandsEveryPut(t *testing.T) {
	const n = 1 << 20
	for _, how := range []string{"put", "remote"} {
		withRegion(t, 8, n, func(ctx context.Context, j *cluster.Job, s *cluster.Symmetric) error {
			to, from := (j.Rank()+3)%8, (j.Rank()+5)%8
			for round := range repeats(5) {
				var err error
				var remote *weft.Remote
				if data := weft.Bytes(pattern(8*round+j.Rank(), n)); how == "put" {
					err = s.Put(ctx, to, 0, data)
				} else {
					remote, err = s.Remote(ctx, to)
					if err == nil {
						err = remote.PutBatch(ctx, []weft.Block{{Buffer: data}})
					}
				}
				if err := errors.Join(err, j.Barrier(ctx)); err != nil {
					return err
				}
				if got, err := settled(ctx, j, s, 0, n); err != nil || !bytes.Equal(got, pattern(8*round+from, n)) {
					return errors.Join(err, fmt.Errorf("round %d by %s has not landed", round, how))
				}
				if err := j.Barrier(ctx); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

func TestAFlagFollowsItsDataRoundARing(t *testing.T) {
	const n, flag = 100_000, 100_000
	withRegion(t, 3, n+8, func(ctx context.Context, j *cluster.Job, s *cluster.Symmetric) error {
		next := (j.Rank() + 1) % 3
		for turn := uint64(j.Rank()); turn < 60; turn += 3 {
			if _, err := s.WaitUntil(ctx, flag, weft.Condition{Is: weft.Equal, Value: turn}); err != nil {
				return err
			}
			if turn > 0 && !bytes.Equal(s.Bytes()[:n], pattern(int(turn), n)) {
				return fmt.Errorf("flag %d came before its data", turn)
			}
			data := weft.Bytes(pattern(int(turn+1), n))
			var err error
			if turn%2 == 0 {
				err = s.PutSignal(ctx, next, 0, data, weft.Signal{Offset: flag, Value: turn + 1})
			} else {
				swap := weft.Atomic{Op: weft.AtomicSwap, Value: turn + 1}
				err = errors.Join(s.Put(ctx, next, 0, data), j.Fence(ctx), s.Atomic(ctx, next, flag, swap))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func TestEveryRankCountsOnOneWord(t *testing.T) {
	withRegion(t, 4, 8, func(ctx context.Context, j *cluster.Job, s *cluster.Symmetric) error {
		one := weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		for range 100 {
			_, err := s.FetchAtomic(ctx, 2, 0, one)
			if err := errors.Join(err, s.Atomic(ctx, 2, 0, one)); err != nil {
				return err
			}
		}
		var word [8]byte
		if err := errors.Join(j.Flush(ctx), j.Barrier(ctx), s.Get(ctx, 2, 0, weft.Bytes(word[:]))); err != nil {
			return err
		}
		if sum := binary.NativeEndian.Uint64(word[:]); sum != 800 {
			return fmt.Errorf("the sum is %d, want 800", sum)
		}
		return nil
	})
}

func TestBadUsesOfARegionAreRefused(t *testing.T) {
	withRegion(t, 2, 8, func(ctx context.Context, j *cluster.Job, s *cluster.Symmetric) error {
		if err := s.Put(ctx, 1, 4, weft.Bytes(make([]byte, 8))); !errors.Is(err, weft.ErrAccess) {
			return errors.Join(err, errors.New("a put out of bounds gave no ErrAccess"))
		}
		if s.Get(ctx, 2, 0, weft.Buffer{}) == nil {
			return errors.New("a get from rank 2 of 2 succeeded")
		}
		brief, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		_, err := s.WaitUntil(brief, 0, weft.Condition{Is: weft.Equal, Value: 1})
		if !errors.Is(err, context.DeadlineExceeded) {
			return errors.Join(err, errors.New("a wait outlasted its deadline"))
		}
		_, err = j.Allocate(ctx, -1)
		blames(t, []error{err}, "could not allocate -1 bytes", 0, 1)
		other, err := j.Allocate(ctx, 8)
		if err := errors.Join(err, j.Barrier(ctx)); err != nil {
			return err
		}
		if err := errors.Join(other.Put(ctx, j.Rank(), 0, weft.Buffer{}), other.Close()); err != nil {
			return err
		}
		if err := other.Put(ctx, j.Rank(), 0, weft.Buffer{}); !errors.Is(err, net.ErrClosed) {
			return errors.Join(err, errors.New("a put after Close gave no net.ErrClosed"))
		}
		return nil
	})
}

// Rank 1 enters the broadcast only after a signal, which follows rank 0's flush.
func TestAFlushDoesNotWaitForABroadcast(t *testing.T) {
	withRegion(t, 2, 16, func(ctx context.Context, j *cluster.Job, s *cluster.Symmetric) error {
		broadcast := func() error { return j.Broadcast(ctx, 0, weft.Bytes(make([]byte, 1<<20))) }
		if j.Rank() == 1 {
			_, err := s.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
			return errors.Join(err, broadcast())
		}
		sent := make(chan error)
		go func() { sent <- broadcast() }()
		time.Sleep(100 * time.Millisecond) // This lets the broadcast begin.
		add := weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		return errors.Join(s.Put(ctx, 1, 8, weft.Bytes([]byte{1})), j.Flush(ctx), s.Atomic(ctx, 1, 0, add), <-sent)
	})
}

// With rank 0 gone, ranks pass a failure on by ending their collective calls' connections, and no others.
func TestRegionsOutliveAJobThatFailsWithoutRankZero(t *testing.T) {
	jobs, ctx := start(t, "tcp", 4), patient(t)
	regions := make([]*cluster.Symmetric, 4)
	succeed(t, jobs, func(j *cluster.Job) (err error) { regions[j.Rank()], err = j.Allocate(ctx, 8); return err })
	for _, s := range regions {
		defer s.Close()
	}
	if err := errors.Join(jobs[0].Broadcast(ctx, 0, weft.Buffer{}), jobs[0].Close()); err != nil {
		t.Fatal(err)
	}
	jobs[2].Abort()
	blames(t, []error{jobs[3].Broadcast(ctx, 0, weft.Buffer{})}, "rank 2", 2)
	succeed(t, []*cluster.Job{jobs[1], jobs[3]}, func(j *cluster.Job) error {
		return regions[j.Rank()].Get(ctx, 4-j.Rank(), 0, weft.Bytes(make([]byte, 8)))
	})
}

func TestARankMayCloseOnSeeingTheLastSignal(t *testing.T) {
	for range repeats(20) {
		ctx := patient(t)
		succeed(t, start(t, paths()[0], 2), func(j *cluster.Job) error {
			s, err := j.Allocate(ctx, 16)
			if err != nil {
				return err
			}
			if j.Rank() == 0 {
				data := weft.Bytes([]byte{1})
				err = errors.Join(s.Put(ctx, 0, 8, data), s.PutSignal(ctx, 1, 8, data, weft.Signal{Value: 1}))
			} else {
				_, err = s.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
			}
			return errors.Join(err, s.Close(), j.Close())
		})
	}
}
