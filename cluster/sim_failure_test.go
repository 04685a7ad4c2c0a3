package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
)

// reactions are what a rank does as soon as it sees an error.
var reactions = []string{"closes", "aborts", "exits"}

func react(reaction string, h *simHost, j *Job) {
	switch reaction {
	case "closes":
		_ = j.Close()
	case "aborts":
		j.Abort()
	case "exits":
		h.kill()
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
func (c cascade) run(t *testing.T, h *simHost, rank int) error {
	j, err := h.join(rank, c.size)
	if err != nil {
		t.Error(err)
		return nil
	}
	defer j.Close()
	ctx := context.Background()
	var followed conn
	leader, follows := c.follows[rank]
	if follows {
		followed, err = j.program.connect(ctx, leader, forProgram)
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
		_ = followed.(*simConn).awaitEnd(ctx, c.reactions[rank] == "exits" || c.withoutCoordinator)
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

func (c cascade) fail(h *simHost, j *Job, call func(context.Context) error) {
	switch c.fault {
	case "cancels":
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = call(ended)
		react(c.reactions[j.rank], h, j)
	case "goes silent":
		h.silence()
	case "is late":
		time.Sleep(time.Hour)
	default:
		react(c.fault, h, j)
	}
}

// The network's jitter decides the order in which the coordinator, and each rank, sees the ranks end.
func TestSimulatedCascadesNameTheRankThatFailedFirst(t *testing.T) {
	named := map[bool]int{}
	for seed := range uint64(*seeds) {
		c := newCascade(seed)
		synctest.Test(t, func(t *testing.T) {
			n := newSimNet(seed, 2*time.Millisecond, 100)
			everyRank(c.size, func(rank int) {
				err := c.run(t, n.host(rank), rank)
				e, _ := errors.AsType[*RankError](err)
				if err != nil && (e == nil || !slices.Equal(e.Ranks, []int{c.victim})) {
					t.Errorf("seed %d: in %+v, rank %d got: %v", seed, c, rank, err)
				}
				n.mu.Lock()
				defer n.mu.Unlock()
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
		n := newSimNet(1, 0, 100)
		everyRank(size, func(rank int) {
			h := n.host(rank)
			switch rank {
			case victim:
				time.AfterFunc(time.Second, h.kill)
			case latecomer:
				time.Sleep(2 * time.Second)
			}
			_, err := h.join(rank, size)
			e, _ := errors.AsType[*RankError](err)
			if rank != victim && (e == nil || !slices.Equal(e.Ranks, []int{victim})) {
				t.Errorf("rank %d got: %v", rank, err)
			}
		})
	})
}

// Rank 0 has closed, and two goroutines of rank 1 lose rank 2. The program may exit as soon as either of them
// sees its error, so the other ranks must know the cause by then.
func TestEachSimulatedCallerWaitsUntilALossIsRelayed(t *testing.T) {
	for delay := time.Duration(0); delay < 2*time.Millisecond; delay += 200 * time.Microsecond {
		synctest.Test(t, func(t *testing.T) {
			const size, follower, victim, witness = 4, 1, 2, 3
			hosts, jobs := newSimNet(1, 0, 100).joinAll(size)
			defer everyRank(size, func(rank int) { _ = jobs[rank].Close() })
			_ = jobs[0].Close()
			time.Sleep(time.Second)
			hosts[victim].kill()
			everyRank(2, func(caller int) {
				time.Sleep(time.Duration(caller) * delay)
				jobs[follower].suspect(victim)
				r := jobs[witness].relay
				r.mu.Lock()
				defer r.mu.Unlock()
				if r.provisional == nil {
					t.Errorf("with a delay of %v, caller %d returned before rank %d knew", delay, caller, witness)
				}
			})
		})
	}
}

// A request about a silent rank times out although the coordinator runs. If Close then ended its connections
// without waiting, a peer's abort could reach the coordinator first, and be taken for the cause.
func TestASimulatedCloseIsNotedFirstAfterARequestHasTimedOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, closer, victim = 3, 1, 2
		n := newSimNet(1, 0, 100)
		hosts, jobs := n.joinAll(size)
		defer everyRank(size, func(rank int) { _ = jobs[rank].Close() })
		n.mu.Lock()
		hosts[victim].mute = true
		n.mu.Unlock()
		jobs[closer].suspect(victim)
		jobs[closer].announceClose()
		co, noted := jobs[0].coordinator, make(chan bool, 1)
		co.do(func() { noted <- co.members[closer].closing })
		if !<-noted {
			t.Error("the rank would end its connections before the coordinator knows that it is closing")
		}
	})
}

// joinAll returns the hosts and jobs of ranks that have all joined.
func (n *simNet) joinAll(size int) ([]*simHost, []*Job) {
	hosts, jobs := make([]*simHost, size), make([]*Job, size)
	everyRank(size, func(rank int) {
		hosts[rank] = n.host(rank)
		jobs[rank], _ = hosts[rank].join(rank, size)
	})
	return hosts, jobs
}
