package perf

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
)

// workerGroup is one side's workers for a case, and their nodes.
type workerGroup struct {
	nodes   []*weft.Node
	workers []*worker
}

// open opens a node that is closed with the group.
func (g *workerGroup) open(cfg weft.Config) (*weft.Node, error) {
	cfg.CloseTimeout = stopTimeout
	node, err := weft.Open(cfg)
	if err == nil {
		g.nodes = append(g.nodes, node)
	}
	return node, err
}

// nodeFor returns the node for the next worker of a test.
func (g *workerGroup) nodeFor(t Test, cfg weft.Config) (*weft.Node, error) {
	if t.Clients && len(g.nodes) > 0 {
		return g.nodes[0], nil
	}
	return g.open(cfg)
}

// close closes the nodes and frees the workers' memory. After a failure it aborts the endpoints
// first. After a success no data is outstanding, so errors in closing are dropped.
func (g *workerGroup) close(failed bool) {
	if failed {
		for _, w := range g.workers {
			w.ep.Abort()
		}
	}
	for _, n := range g.nodes {
		_ = n.Close()
	}
	for _, w := range g.workers {
		w.free()
	}
}

// each runs work for every worker at once. The first error cancels the others, and is returned.
func (g *workerGroup) each(ctx context.Context, work func(context.Context, int, *worker) error) error {
	tasks, ctx := errgroup.WithContext(ctx)
	for i, w := range g.workers {
		tasks.Go(func() error { return work(ctx, i, w) })
	}
	return tasks.Wait()
}
