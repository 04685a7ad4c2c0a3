// Kvcache hands a language model's paged KV cache from a prefill process to a decode
// process. Each has a pool of pages, and a sequence's pages lie scattered in both.
// Prefill sends its page table, and decode fetches every layer's pages with one batch.
//
//	go run ./examples/kvcache [-gpu]    # or under a launcher, as in mpiexec -n 2 ./kvcache
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"time"

	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/examples/internal/pair"
)

var (
	onGPU  = flag.Bool("gpu", false, "keep both pools in GPU memory")
	layers = flag.Int("layers", 32, "layers of the model")
	pages  = flag.Int("pages", 32, "pages of a sequence in each layer; a pool has twice as many")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	if min(*layers, *pages) < 1 || *layers > 1<<14 / *pages {
		return errors.New("-layers and -pages must be 1 or more, and their product at most 16384")
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	return pair.Run(ctx, runRank)
}

// runRank makes rank 0 the prefill process, and rank 1 the decode process.
func runRank(ctx context.Context, job *cluster.Job) error {
	p, err := newPool(job)
	if err != nil {
		return err
	}
	ep, err := job.Endpoint(ctx, 1-job.Rank())
	if err != nil {
		return err
	}
	if job.Rank() == 0 {
		return prefill(ctx, ep, p)
	}
	return decode(ctx, ep, p)
}
