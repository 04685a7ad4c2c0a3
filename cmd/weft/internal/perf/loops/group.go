// Package loops runs and times the loops of weft perf's tests, through Weft's public API.
//
// Each side of a case is a Group, which has a worker for each thread. The client's workers run rounds
// of the test's loop, first to warm up and then timed. The files, by stage:
//
//   - The workers: worker.go. Their memory is in buffer.go and region.go, and the patterns that verify
//     it are in verify.go.
//   - The loops: tagged.go, stepwise.go (probing and polling), ordered.go (on CUDA streams),
//     active.go, stream.go (a net.Conn), transfer.go (puts and gets), put_pong.go and atomics.go.
//     solo.go runs both sides of a loop on one goroutine.
//   - The figures: meter.go times one worker, timeline.go follows them all, peak.go finds their best rate,
//     cpu.go measures the two processes, and measure.go adds it all up.
//
// Payload and Stopwatch lend buffers and a meter to weft mesh, which has loops of its own.
package loops

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/diag/eventlog"
)

// Group is one side's workers for a case, and their nodes. Fill in its exported fields, give it its
// workers with Add or PairUp, and close it when the case is over.
type Group struct {
	Plan   perf.Plan
	Config weft.Config // Each node is opened with these settings.
	Client bool

	// ServerClock asks the server for its CPUClock. It is nil if the server is in this process.
	ServerClock func(context.Context) (CPUClock, error)

	nodes   []*weft.Node
	workers []*worker
}

// Open is weft.Open for a tool, which reports lost peers, paths and refused callers in its own output.
func Open(cfg weft.Config) (*weft.Node, error) {
	cfg.Logger = eventlog.Demote(cfg.Logger, eventlog.All)
	return weft.Open(cfg)
}

// nextNode returns the node for the next worker. It is closed with the group.
func (g *Group) nextNode() (*weft.Node, error) {
	if g.Plan.Spec.Clients && len(g.nodes) > 0 {
		return g.nodes[0], nil
	}
	node, err := Open(g.Config)
	if err == nil {
		g.nodes = append(g.nodes, node)
	}
	return node, err
}

// Add adds the worker of the next thread. It calls connect to get an endpoint on the worker's node.
func (g *Group) Add(connect func(*weft.Node) (*weft.Endpoint, error)) error {
	node, err := g.nextNode()
	if err != nil {
		return err
	}
	ep, err := connect(node)
	if err != nil {
		return err
	}
	g.workers = append(g.workers, newWorker(g.Plan, node, ep, len(g.workers), g.Client))
	return nil
}

// Path returns the path of the first worker.
func (g *Group) Path() weft.Path { return g.workers[0].ep.Path() }

// Prepare allocates the client's buffers, and waits until Serve has done so on the other side.
func (g *Group) Prepare(ctx context.Context) error {
	return g.each(ctx, func(ctx context.Context, w *worker) error {
		if err := w.prepare(ctx); err != nil {
			return err
		}
		_, err := w.ep.Recv(ctx, TagHello, weft.Buffer{})
		return err
	})
}

// Serve allocates the server's buffers, and runs its loops until an endpoint or ctx ends.
func (g *Group) Serve(ctx context.Context) error {
	if err := g.each(ctx, func(ctx context.Context, w *worker) error { return w.prepare(ctx) }); err != nil {
		return err
	}
	runtime.GC() // Otherwise the allocation of the buffers could start a collection during the run.
	return g.each(ctx, func(ctx context.Context, w *worker) error {
		if err := w.ep.Send(ctx, TagHello, weft.Buffer{}); err != nil {
			return err
		}
		return w.loop.serve(ctx)
	})
}

// Abort fails the workers' endpoints. That also ends a loop which never waits, such as one of mapped puts.
func (g *Group) Abort() {
	for _, w := range g.workers {
		w.ep.Abort()
	}
}

// Close closes the nodes and frees the workers' memory. After a failure it aborts the endpoints
// first. After a success no data is outstanding, so errors in closing are dropped.
func (g *Group) Close(failed bool) {
	if failed {
		g.Abort()
	}
	for _, n := range g.nodes {
		_ = n.Close()
	}
	for _, w := range g.workers {
		w.free()
	}
}

// each runs work for every worker at once. The first error cancels the others, and is returned.
func (g *Group) each(ctx context.Context, work func(context.Context, *worker) error) error {
	tasks, ctx := errgroup.WithContext(ctx)
	for _, w := range g.workers {
		tasks.Go(func() error { return work(ctx, w) })
	}
	return tasks.Wait()
}
