package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/cluster/internal/simnet"
)

// reactions are what a rank does as soon as it sees an error.
var reactions = []string{"closes", "aborts", "exits"}

func react(reaction string, h *simnet.Host, j *Job) {
	switch reaction {
	case "closes":
		_ = j.Close()
	case "aborts":
		j.Abort()
	case "exits":
		h.Kill()
	}
}

// A cascade is a job in which one rank fails, and takes others with it one after another.
type cascade struct {
	size, victim int
	fault        string

	// With withoutCoordinator, rank 0 has finished the job's last call and closed before the fault.
	withoutCoordinator bool

	// A rank in follows waits on its endpoint to that other rank. The rest are in a collective call.
	follows   map[int]int
	reactions []string
	call      uint64
}

func newCascade(seed uint64) cascade {
	rng := rand.New(rand.NewPCG(seed, 3))
	faults := []string{"exits", "aborts", "closes", "cancels", "goes silent", "is late"}
	c := cascade{size: 4 + rng.IntN(14), withoutCoordinator: rng.IntN(3) == 0, follows: map[int]int{}, call: rng.Uint64()}
	c.fault = faults[seed%uint64(len(faults))]
	order := rng.Perm(c.size)
	if c.withoutCoordinator {
		order = slices.DeleteFunc(order, func(rank int) bool { return rank == 0 })
	}
	c.victim = order[0]
	for range c.size {
		c.reactions = append(c.reactions, reactions[rng.IntN(len(reactions))])
	}

	// A rank that closes has not failed, until a call needs it. Only a coordinator can see that in time.
	closes := c.fault == "closes" || c.fault == "cancels" && c.reactions[c.victim] == "closes"
	if closes && c.reactions[0] == "exits" {
		c.reactions[0] = "aborts"
	}
	followers := rng.IntN(3)
	if c.fault == "is late" || closes && c.withoutCoordinator {
		followers = 0
	}
	for i := range followers {
		c.follows[order[i+1]] = order[i]
	}
	return c
}

// run is one rank's part. It returns the error of its collective call.
func (c cascade) run(t *testing.T, h *simnet.Host, rank int) error {
	j, err := joinOn(h, rank, c.size)
	if err != nil {
		t.Error(err)
		return nil
	}
	defer j.Close()
	ctx := context.Background()
	var followed peer.Conn
	leader, follows := c.follows[rank]
	if follows {
		followed, err = j.control.Program.Connect(ctx, leader, peer.ForProgram)
	}
	err = errors.Join(err, j.Barrier(ctx))
	if err != nil {
		t.Error(err)
		return nil
	}
	call := func(ctx context.Context) error {
		if c.withoutCoordinator {
			return j.Broadcast(ctx, 0, weft.Buffer{})
		}
		return errors.Join(perform(ctx, j, c.call), j.Barrier(ctx))
	}
	if c.withoutCoordinator && rank == 0 {
		return call(ctx)
	}
	time.Sleep(time.Second)

	switch {
	case follows:
		// A rank that aborts or closes need not have looked at the error.
		_ = simnet.AwaitEnd(ctx, followed, c.reactions[rank] == "exits" || c.withoutCoordinator)
	case rank == c.victim:
		time.Sleep(time.Second)
		c.fail(h, j, call)
		return nil
	default:
		limited, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		err = call(limited)
	}
	if err != nil || follows {
		react(c.reactions[rank], h, j)
	}
	time.Sleep(2 * time.Minute)
	return err
}

func (c cascade) fail(h *simnet.Host, j *Job, call func(context.Context) error) {
	switch c.fault {
	case "cancels":
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = call(ended)
		react(c.reactions[j.rank], h, j)
	case "goes silent":
		h.Silence()
	case "is late":
		time.Sleep(time.Hour)
	default:
		react(c.fault, h, j)
	}
}

// The network's jitter decides the order in which the coordinator, and each rank, sees the ranks end.
func TestSimulatedCascadesNameTheRankThatFailedFirst(t *testing.T) {
	var mu sync.Mutex
	named := map[bool]int{}
	for seed := range seedCount() {
		c := newCascade(seed)
		synctest.Test(t, func(t *testing.T) {
			n := simnet.New(seed, 2*time.Millisecond, 100)
			simnet.EveryRank(c.size, func(rank int) {
				err := c.run(t, n.Host(rank), rank)
				e, _ := errors.AsType[*RankError](err)
				if err != nil && (e == nil || !slices.Equal(e.Ranks, []int{c.victim})) {
					t.Errorf("seed %d: in %+v, rank %d got: %v", seed, c, rank, err)
				}
				mu.Lock()
				defer mu.Unlock()
				if err != nil {
					named[c.withoutCoordinator]++
				}
			})
		})
	}
	if *seeds >= 100 && (named[false] == 0 || named[true] == 0) {
		t.Errorf("%d calls failed with a coordinator, and %d without", named[false], named[true])
	}
}

func TestASimulatedRankThatArrivesAfterALossIsToldOfIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, victim, latecomer = 4, 1, 3
		n := simnet.New(1, 0, 100)
		simnet.EveryRank(size, func(rank int) {
			h := n.Host(rank)
			switch rank {
			case victim:
				time.AfterFunc(time.Second, h.Kill)
			case latecomer:
				time.Sleep(2 * time.Second)
			}
			_, err := joinOn(h, rank, size)
			e, _ := errors.AsType[*RankError](err)
			if rank != victim && (e == nil || !slices.Equal(e.Ranks, []int{victim})) {
				t.Errorf("rank %d got: %v", rank, err)
			}
		})
	})
}
