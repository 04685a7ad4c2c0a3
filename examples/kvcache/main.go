// Kvcache hands a language model's paged KV cache from a prefill process to a decode
// process. Each has a pool of pages, and a sequence's pages lie scattered in both.
// Prefill sends its page table, and decode fetches every layer's pages with one batch.
//
//	go run ./examples/kvcache [-gpu]
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/exec"
	"time"

	"github.com/weftcomm/weft"
)

// The decode process finds the address of the prefill process here.
const addressVariable = "KVCACHE_PREFILL"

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
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	p, err := newPool(node)
	if err != nil {
		return err
	}
	if address := os.Getenv(addressVariable); address != "" {
		ep, err := node.Dial(ctx, address)
		if err != nil {
			return err
		}
		return decode(ctx, ep, p)
	}

	listener, err := node.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	child := exec.CommandContext(ctx, os.Args[0], os.Args[1:]...)
	child.Env = append(os.Environ(), addressVariable+"="+listener.Addr().String())
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	exited := make(chan error, 1)
	go func() {
		exited <- child.Run()
		listener.Close()
	}()
	ep, err := listener.Accept(ctx)
	if err == nil {
		err = errors.Join(prefill(ctx, ep, p), ep.Close())
	}
	return errors.Join(err, <-exited)
}
