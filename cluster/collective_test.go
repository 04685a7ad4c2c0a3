package cluster_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

func pattern(seed, size int) []byte {
	p := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(p)
	return p
}

func TestCollectivesCarryTheirData(t *testing.T) {
	for _, path := range paths() {
		for _, size := range []int{1, 2, 3, 6} {
			t.Run(fmt.Sprint(path, size), func(t *testing.T) {
				ctx := patient(t)
				succeed(t, start(t, path, size), func(j *cluster.Job) error {
					for _, n := range []int{0, 5, 200_000} {
						for root := range size {
							got, want := make([]byte, n), pattern(root, n)
							if j.Rank() == root {
								copy(got, want)
							}
							if err := j.Broadcast(ctx, root, weft.Bytes(got)); err != nil || !bytes.Equal(got, want) {
								return errors.Join(err, fmt.Errorf("a broadcast of %d bytes from %d differs", n, root))
							}
						}
						got, want := make([]byte, n*size), pattern(9, n*size)
						copy(got[j.Rank()*n:], want[j.Rank()*n:][:n])
						if err := j.AllGather(ctx, weft.Bytes(got)); err != nil || !bytes.Equal(got, want) {
							return errors.Join(err, fmt.Errorf("an all-gather of %d bytes each differs", n))
						}
					}
					return j.Close()
				})
			})
		}
	}
}

func TestNoRankLeavesABarrierEarly(t *testing.T) {
	ctx := patient(t)
	var entered atomic.Int64
	succeed(t, start(t, paths()[0], 5), func(j *cluster.Job) error {
		for round := range 200 {
			entered.Add(1)
			if err := j.Barrier(ctx); err != nil {
				return err
			}
			if n := entered.Load(); n < int64(5*(round+1)) {
				return fmt.Errorf("left barrier %d after %d entries", round, n)
			}
		}
		return j.Close()
	})
}

func TestAReceiveForAnyTagTakesNothingOfTheJobs(t *testing.T) {
	ctx := patient(t)
	succeed(t, start(t, paths()[0], 4), func(j *cluster.Job) error {
		var r weft.Request
		var from [1]byte
		err := j.Node().StartRecv(&r, weft.Match{Ignore: weft.AllBits}, weft.Bytes(from[:]))
		if err := errors.Join(err, j.Barrier(ctx)); err != nil {
			return err
		}
		next, err := j.Endpoint(ctx, (j.Rank()+1)%4)
		if err != nil {
			return err
		}
		if err := next.Send(ctx, 7, weft.Bytes([]byte{byte(j.Rank())})); err != nil {
			return err
		}
		st, err := r.Wait(ctx)
		if rank, ok := j.RankOf(st.Peer); err != nil || st.Tag != 7 || !ok || rank != int(from[0]) || rank != (j.Rank()+3)%4 {
			return errors.Join(err, fmt.Errorf("got tag %d from rank %d, %v, which says it is %d", st.Tag, rank, ok, from[0]))
		}
		return j.Barrier(ctx)
	})
}

func TestRanksThatDialEachOtherShareOneEndpoint(t *testing.T) {
	for _, path := range paths() {
		ctx := patient(t)
		const size = 6
		succeed(t, start(t, path, size), func(j *cluster.Job) error {
			errs := make(chan error, 2*size)
			for i := range 2 * size {
				go func() { errs <- greet(ctx, j, i%size, i >= size) }()
			}
			var err error
			for range 2 * size {
				err = errors.Join(err, <-errs)
			}
			return errors.Join(err, j.Barrier(ctx))
		})
	}
}

// greet exchanges a message, or else a word on the stream, with a rank that does the same.
func greet(ctx context.Context, j *cluster.Job, rank int, stream bool) error {
	if rank == j.Rank() {
		return nil
	}
	ep, err := j.Endpoint(ctx, rank)
	if err != nil {
		return err
	}
	out, in := []byte{byte(j.Rank())}, []byte{255}
	if stream {
		if _, err = ep.Conn().Write(out); err == nil {
			_, err = ep.Conn().Read(in)
		}
	} else if err = ep.Send(ctx, 1, weft.Bytes(out)); err == nil {
		_, err = ep.Recv(ctx, 1, weft.Bytes(in))
	}
	if err == nil && int(in[0]) != rank {
		err = fmt.Errorf("the endpoint to rank %d leads to %d", rank, in[0])
	}
	return err
}

func TestARankThatIsLateForACollectiveIsNamed(t *testing.T) {
	jobs := start(t, paths()[0], 6)
	succeed(t, jobs, func(j *cluster.Job) error { return j.Barrier(patient(t)) })
	errs := each(without(jobs, 4), func(j *cluster.Job) error {
		ctx := patient(t)
		if j.Rank() == 1 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, time.Second)
			defer cancel()
		}
		return j.Barrier(ctx)
	})
	blames(t, errs, "has not entered the job's collective call 2, a barrier, which rank 1 gave up", 4)
	if !errors.Is(errs[1], context.DeadlineExceeded) || errors.Is(errs[0], context.DeadlineExceeded) {
		t.Errorf("only rank 1's context ended, and ranks 0 and 1 got %q", errs[:2])
	}
	blames(t, []error{jobs[4].Barrier(patient(t))}, "has not entered", 4)
}

func TestARankThatClosesIsNamed(t *testing.T) {
	for _, rank := range []int{0, 3} {
		jobs := start(t, paths()[0], 6)
		if err := jobs[rank].Close(); err != nil {
			t.Fatal(err)
		}
		errs := each(without(jobs, rank), func(j *cluster.Job) error { return j.Barrier(patient(t)) })
		blames(t, errs, "has left without entering the job's collective call 1", rank)
		if !errors.Is(errs[0], io.EOF) {
			t.Errorf("%v is not io.EOF", errs[0])
		}
		if err := jobs[rank].Barrier(patient(t)); !errors.Is(err, net.ErrClosed) {
			t.Errorf("a barrier after Close gave %v", err)
		}
	}
}

func TestRanksInDifferentCallsAreTold(t *testing.T) {
	errs := each(start(t, paths()[0], 4), func(j *cluster.Job) error {
		size := 16
		if j.Rank() == 2 {
			size = 8
		}
		return j.AllGather(patient(t), weft.Bytes(make([]byte, size)))
	})
	for _, err := range errs {
		_, ok := errors.AsType[*cluster.RankError](err)
		says := func(words string) bool { return strings.Contains(err.Error(), words) }
		if !ok || !says("all-gather of 8 bytes") || !says("all-gather of 16 bytes") {
			t.Errorf("got %v, want both sizes", err)
		}
	}
}

func TestABadArgumentLeavesTheJobWell(t *testing.T) {
	jobs, ctx := start(t, paths()[0], 2), patient(t)
	j := jobs[1]
	endpoint := func(rank int) error { _, err := j.Endpoint(ctx, rank); return err }
	for want, err := range map[string]error{
		"no rank 2 in a job of 2":      j.Broadcast(ctx, 2, weft.Buffer{}),
		"3 bytes cannot be cut into 2": j.AllGather(ctx, weft.Bytes(make([]byte, 3))),
		"is a Vector":                  j.AllGather(ctx, weft.Vector([]byte{1}, []byte{2})),
		"no rank -1":                   endpoint(-1),
		"rank 1 is this one":           endpoint(1),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	succeed(t, jobs, func(j *cluster.Job) error { return j.Barrier(ctx) })
}

func TestACallWhoseContextHasEndedFailsTheJob(t *testing.T) {
	jobs := start(t, paths()[0], 3)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := jobs[1].Barrier(ended); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	errs := each(without(jobs, 1), func(j *cluster.Job) error { return j.Barrier(patient(t)) })
	blames(t, errs, "gave up the job's collective call 1", 1)
	blames(t, []error{jobs[1].Barrier(patient(t))}, "context canceled", 1)
}

// A first message can reach a handler before the dial that carries it has returned.
func TestAHandlerKnowsEverySendersRank(t *testing.T) {
	const size = 6
	ctx := patient(t)
	succeed(t, start(t, "tcp", size), func(j *cluster.Job) error {
		errs := make(chan error, 2*size)
		err := j.Node().Handle(0, func(_ context.Context, m weft.Message) {
			if rank, ok := j.RankOf(m.Peer); !ok || rank != int(m.Header()[0]) {
				errs <- fmt.Errorf("a message of rank %d's is from %d, %v", m.Header()[0], rank, ok)
			} else {
				errs <- nil
			}
		})
		if err := errors.Join(err, j.Barrier(ctx)); err != nil {
			return err
		}
		for i := 1; i < size; i++ {
			go func() {
				ep, err := j.Endpoint(ctx, (j.Rank()+i)%size)
				if err == nil {
					err = ep.SendActive(ctx, 0, []byte{byte(j.Rank())}, weft.Buffer{})
				}
				errs <- err
			}()
		}
		for range 2 * (size - 1) {
			err = errors.Join(err, <-errs)
		}
		return errors.Join(err, j.Barrier(ctx))
	})
}
