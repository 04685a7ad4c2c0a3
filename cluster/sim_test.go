package cluster

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/bits"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/cluster/internal/simnet"
)

var (
	seeds    = flag.Int("seeds", 400, "how many jobs TestSimulatedJobsNameTheRankAtFault runs")
	simRanks = flag.Int("ranks", 300, "the size of TestALargeSimulatedJob")
)

// seedCount returns the flag's value, or at most 100 under -short.
func seedCount() uint64 {
	if testing.Short() {
		return uint64(min(*seeds, 100))
	}
	return uint64(*seeds)
}

func joinOn(h *simnet.Host, rank, size int) (*Job, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	place := launch.Place{Rank: rank, Size: size, Rendezvous: "10.0.0.0:7000"}
	return (&joiner{place: place, host: fmt.Sprint("host", rank/8), open: h.Open}).run(ctx)
}

var errWrongData = errors.New("wrong data")

// perform makes the collective call that a number stands for, and checks its data.
func perform(ctx context.Context, j *Job, number uint64) error {
	rng := rand.New(rand.NewPCG(number, 2))
	part, root := rng.IntN(40), rng.IntN(j.size)
	want := make([]byte, part*j.size)
	for i := range want {
		want[i] = byte(rng.Uint32())
	}
	got := make([]byte, len(want))
	var err error
	switch number % 3 {
	case 0:
		return j.Barrier(ctx)
	case 1:
		if j.rank == root {
			copy(got, want)
		}
		err = j.Broadcast(ctx, root, weft.Bytes(got))
	default:
		copy(got[j.rank*part:], want[j.rank*part:][:part])
		err = j.AllGather(ctx, weft.Bytes(got))
	}
	if err == nil && !bytes.Equal(got, want) {
		return errWrongData
	}
	return err
}

// Each seed has a job run random collective calls while one rank goes wrong. A hang is a
// deadlock, which synctest reports. Goroutines that are due at one instant run in any order.
func TestSimulatedJobsNameTheRankAtFault(t *testing.T) {
	faults := []string{"none", "killed", "absent", "closes", "aborts", "late", "cancels"}
	named := map[string]int{}
	for seed := range seedCount() {
		fault := faults[seed%uint64(len(faults))]
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			size := 2 + rng.IntN(20)
			n := simnet.New(seed, time.Duration(rng.IntN(2000))*time.Microsecond, 100)
			script := append(make([]uint64, rng.IntN(6)), 0)
			for i := range script[1:] {
				script[i] = rng.Uint64()
			}
			victim, step, moment := rng.IntN(size), rng.IntN(len(script)), time.Duration(rng.IntN(80_000))*time.Microsecond

			errs := make([]error, size)
			simnet.EveryRank(size, func(rank int) {
				h, mine := n.Host(rank), map[bool]string{true: fault}[rank == victim]
				switch mine {
				case "absent":
					return
				case "killed":
					defer time.AfterFunc(moment, h.Kill).Stop()
				}
				j, err := joinOn(h, rank, size)
				errs[rank] = err
				if err != nil {
					return
				}
				defer j.Close()
				defer func() {
					if errs[rank] != nil {
						react(reactions[(int(seed)/len(faults)+rank%2)%len(reactions)], h, j)
					}
				}()
				for i := 0; i < len(script) && errs[rank] == nil; i++ {
					ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
					if fault != "late" {
						ctx = context.Background()
					}
					defer cancel()
					switch now := i == step; {
					case now && mine == "closes":
						return
					case now && mine == "aborts":
						j.Abort()
						return
					case now && mine == "late":
						time.Sleep(time.Hour)
					case now && mine == "cancels":
						ctx, cancel = context.WithCancel(ctx)
						defer time.AfterFunc(moment/100+1, cancel).Stop()
					}
					errs[rank] = perform(ctx, j, script[i])
				}
			})

			for rank, err := range errs {
				e, _ := errors.AsType[*RankError](err)
				switch {
				case errors.Is(err, errWrongData) || fault == "none" && err != nil:
				case fault == "none" || rank == victim:
					continue
				case err == nil:
					if fault == "killed" || fault == "cancels" {
						continue
					}
				case e == nil:
				case slices.Equal(e.Ranks, []int{victim}):
					named[fault]++
					continue
				}
				t.Fatalf("seed %d: rank %d of %d is %s in step %d of %d, and rank %d got: %v",
					seed, victim, size, fault, step, len(script), rank, err)
			}
		})
	}
	for _, fault := range faults[1:] {
		if named[fault] == 0 && *seeds >= 100 {
			t.Errorf("no rank was ever blamed as %s", fault)
		}
	}
}

// Whatever the order of their dials, both ranks of a pair must end with the two ends of one connection.
func TestSimulatedDialsThatCrossLeaveOneLink(t *testing.T) {
	crossed := 0
	for seed := range seedCount() / 4 {
		synctest.Test(t, func(t *testing.T) {
			const size = 4
			n := simnet.New(seed, 500*time.Microsecond, 100)
			var jobs [size]*Job
			var conns [size][size]peer.Conn
			simnet.EveryRank(size, func(rank int) { jobs[rank], _ = joinOn(n.Host(rank), rank, size) })
			simnet.EveryRank(size*size, func(i int) {
				time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, uint64(i))).IntN(8000)) * time.Microsecond)
				conns[i/size][i%size], _ = jobs[i/size].control.Program.Connect(t.Context(), i%size, peer.ForProgram)
			})
			for a := range size {
				for b := range a {
					if !simnet.Linked(conns[a][b], conns[b][a]) {
						t.Fatalf("seed %d: ranks %d and %d do not share a connection", seed, a, b)
					}
				}
			}
			simnet.EveryRank(size, func(rank int) { _ = jobs[rank].Close() })
			crossed += n.Dials - size - size*(size+1)/2
		})
	}
	if crossed == 0 {
		t.Error("no dials crossed")
	}
}

// slowNode takes a while over Close, after its connections have ended.
type slowNode struct {
	peer.Node
	delay time.Duration
}

func (p slowNode) Close() error {
	defer time.Sleep(p.delay)
	return p.Node.Close()
}

// The others' calls fail when its connections end, which is before it sends the coordinator its last record.
func TestASimulatedRankThatClosesDuringACallHasLeft(t *testing.T) {
	for _, victim := range []int{0, 3} {
		synctest.Test(t, func(t *testing.T) {
			const size = 4
			n := simnet.New(1, 0, 100)
			simnet.EveryRank(size, func(rank int) {
				h := n.Host(rank)
				open := func(cfg weft.Config) (peer.Node, error) {
					p, err := h.Open(cfg)
					return slowNode{p, 10 * time.Millisecond}, err
				}
				place := launch.Place{Rank: rank, Size: size, Rendezvous: "10.0.0.0:7000"}
				j, err := (&joiner{place: place, open: open}).run(t.Context())
				if err != nil {
					t.Error(err)
					return
				}
				defer j.Close()
				if rank == victim {
					time.Sleep(time.Second)
					return
				}
				err = j.Barrier(t.Context())
				if !errors.Is(err, io.EOF) || !strings.Contains(err.Error(), "has left without entering") {
					t.Errorf("rank %d closed, and rank %d got: %v", victim, rank, err)
				}
			})
		})
	}
}

func memoryInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc + m.StackInuse)
}

// The times are virtual, so they count steps. It logs the figures that docs/reference/performance.md has.
func TestALargeSimulatedJob(t *testing.T) {
	size, before := *simRanks, memoryInUse()
	steps := bits.Len(uint(size - 1))
	synctest.Test(t, func(t *testing.T) {
		n, jobs := simnet.New(1, 0, 64<<10), make([]*Job, size)
		timed := func(f func(rank int) error) time.Duration {
			start := time.Now()
			simnet.EveryRank(size, func(rank int) {
				if err := f(rank); err != nil {
					t.Error(err)
				}
			})
			return time.Since(start)
		}
		join := timed(func(rank int) (err error) { jobs[rank], err = joinOn(n.Host(rank), rank, size); return err })
		if t.Failed() {
			return
		}
		defer simnet.EveryRank(size, func(rank int) { _ = jobs[rank].Close() })
		joined := memoryInUse()
		barrier := func(rank int) error { return jobs[rank].Barrier(t.Context()) }
		first := timed(barrier)
		t.Logf("%d ranks: Join %v and %d KiB each; the first barrier %v, and then %d KiB each",
			size, join, (joined-before)/size>>10, first, (memoryInUse()-before)/size>>10)

		dials := n.Dials
		for name, call := range map[string]func(int) error{
			"barrier":    barrier,
			"broadcast":  func(rank int) error { return jobs[rank].Broadcast(t.Context(), size/3, weft.Bytes(make([]byte, 8))) },
			"all-gather": func(rank int) error { return jobs[rank].AllGather(t.Context(), weft.Bytes(make([]byte, 8*size))) },
		} {
			// A step of an all-gather may have a second message, and its bytes take time too.
			took, most := timed(call), time.Duration(2*steps)*simnet.Latency+simnet.PerKiB*time.Duration(8*size)/1024
			t.Logf("%s: %v", name, took)
			if took > most {
				t.Errorf("a %s took %v, which is more than %d steps", name, took, steps)
			}
		}
		if conns := len(jobs[1].control.Internal.Connected()); conns > 2*steps || n.Dials != dials {
			t.Errorf("a rank has %d connections for %d steps, and later calls dialled %d more",
				conns, steps, n.Dials-dials)
		}
	})
}
