package loops

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
)

// shortestCPUSpan is the least time over which CPU use is reported. The kernel adds a running thread's
// time to its process's only at each tick, and ticks can be 10 ms apart.
const shortestCPUSpan = 50 * time.Millisecond

// CPUClock is the user and system time that a process had used at one moment.
type CPUClock struct {
	Used time.Duration `json:"used"`
	At   time.Duration `json:"at"` // This is on the process's own monotonic clock.
}

// ReadCPUClock reads this process's clock.
func ReadCPUClock() CPUClock { return CPUClock{results.ProcessCPUTime(), sys.Now()} }

// since returns the time that was used, and the time that passed, after an earlier reading.
func (c CPUClock) since(before CPUClock) CPUClock {
	return CPUClock{c.Used - before.Used, c.At - before.At}
}

func (c CPUClock) percent() float64 { return 100 * float64(c.Used) / float64(c.At) }

// cpuClocks has a reading of each process. That of the server is zero if it is this process.
type cpuClocks struct{ client, server CPUClock }

func (g *Group) readClocks(ctx context.Context) (clocks cpuClocks, err error) {
	if g.ServerClock != nil {
		if clocks.server, err = g.ServerClock(ctx); err != nil {
			return clocks, fmt.Errorf("asking for the server's CPU time: %w", err)
		}
	}
	clocks.client = ReadCPUClock()
	return clocks, nil
}

// addCPU gives r the CPU time that both processes have used since an earlier reading.
func (g *Group) addCPU(ctx context.Context, r *results.Result, before cpuClocks) error {
	client := ReadCPUClock().since(before.client) // This leaves out the wait for the server's answer.
	after, err := g.readClocks(ctx)
	if err != nil {
		return err
	}
	server, hasServer := after.server.since(before.server), g.ServerClock != nil
	if hasServer && (server.Used < 0 || server.At <= 0) {
		return errors.New("the server's CPU clock has gone backwards")
	}
	if client.At >= shortestCPUSpan {
		r.CPUUse = &results.CPUUse{Client: client.percent()}
		if hasServer {
			r.CPUUse.Server = new(server.percent())
		}
	}
	if g.Plan.Spec.Clients && r.Iterations > 0 {
		perRequest := func(c CPUClock) float64 { return float64(c.Used) / 1e3 / float64(r.Iterations) }
		r.CPU = &results.CPUTime{Client: perRequest(client)}
		if hasServer {
			r.CPU.Server = new(perRequest(server))
		}
	}
	return nil
}
