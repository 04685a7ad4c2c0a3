package mesh

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cmd/weft/internal/spawn"
)

// MaxSpawn is the most ranks that Spawn makes.
const MaxSpawn = 256

// Children is the other ranks of a job from Spawn.
type Children []*spawn.Child

// Spawn makes this process rank 0 of a job on loopback, and the others by running this program
// again with args. They get their ranks, and a new secret, in their environment.
func Spawn(ctx context.Context, cfg cluster.Config, size int, args ...string) (*cluster.Job, Children, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var children Children
	secret := rand.Text() + rand.Text()
	cfg.Node.Secret, cfg.Rendezvous, cfg.Size, cfg.Interface = weft.Secret(secret), "127.0.0.1:0", size, "127.0.0.1/32"
	cfg.Listening = func(at net.Addr) {
		for rank := 1; rank < size && ctx.Err() == nil; rank++ {
			environ := append(os.Environ(),
				"WEFT_RENDEZVOUS="+at.String(), "WEFT_RANK="+strconv.Itoa(rank), "WEFT_SIZE="+strconv.Itoa(size),
				"WEFT_SECRET="+secret, "WEFT_SECRET_FILE=", "WEFT_INTERFACE="+cfg.Interface)
			child, err := spawn.Start(environ, nil, os.Stderr, args...)
			if err != nil {
				fail(fmt.Errorf("starting rank %d: %w", rank, err))
				return
			}
			children = append(children, child)
		}
	}
	job, err := cluster.Join(ctx, cfg)
	if err != nil {
		children.Stop()
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, nil, err
	}
	return job, children, nil
}

// Stop returns when every child is gone.
func (c Children) Stop() {
	var all sync.WaitGroup
	for _, child := range c {
		all.Go(child.Stop)
	}
	all.Wait()
}
