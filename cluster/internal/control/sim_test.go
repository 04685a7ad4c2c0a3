package control

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft/cluster/internal/simnet"
)

// Rank 0 has closed, and two goroutines of rank 1 lose rank 2. The program may exit as soon as either of them
// sees its error, so the other ranks must know the cause by then.
func TestEachSimulatedCallerWaitsUntilALossIsRelayed(t *testing.T) {
	for delay := time.Duration(0); delay < 2*time.Millisecond; delay += 200 * time.Microsecond {
		synctest.Test(t, func(t *testing.T) {
			const size, follower, victim, witness = 4, 1, 2, 3
			hosts, clients := joinAll(size)
			defer simnet.EveryRank(size, func(rank int) { _ = clients[rank].Close() })
			_ = clients[0].Close()
			time.Sleep(time.Second)
			hosts[victim].Kill()
			simnet.EveryRank(2, func(caller int) {
				time.Sleep(time.Duration(caller) * delay)
				clients[follower].Suspect(victim)
				r := clients[witness].relay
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
		hosts, clients := joinAll(size)
		defer simnet.EveryRank(size, func(rank int) { _ = clients[rank].Close() })
		hosts[victim].Mute()
		clients[closer].Suspect(victim)
		clients[closer].announceClose()
		co, noted := clients[0].coordinator, make(chan bool, 1)
		co.do(func() { noted <- co.members[closer].closing })
		if !<-noted {
			t.Error("the rank would end its connections before the coordinator knows that it is closing")
		}
	})
}

// joinAll returns the simulated hosts and the clients of ranks that have all joined.
func joinAll(size int) ([]*simnet.Host, []*Client) {
	n, hosts, clients := simnet.New(1, 0, 100), make([]*simnet.Host, size), make([]*Client, size)
	simnet.EveryRank(size, func(rank int) {
		hosts[rank] = n.Host(rank)
		cfg := Config{Rank: rank, Size: size, Targets: []Target{{Address: "10.0.0.0:7000"}}, Open: hosts[rank].Open}
		if rank == 0 {
			node, _ := cfg.Open(cfg.Node) // A simulated node always opens and listens.
			_, _ = node.Listen(cfg.Targets[0].Address)
			cfg.Coordinator = StartCoordinator(node, Terms{Size: size})
		}
		clients[rank], _ = Join(context.Background(), cfg)
	})
	return hosts, clients
}
