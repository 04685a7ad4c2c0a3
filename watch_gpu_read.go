package weft

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// This file reads the words of a region on a GPU, for WaitUntil. A read shares its CUDA stream, so it can be behind
// a kernel that waits for room on the GPU. It cannot be withdrawn from the stream, but its caller can give it up.

const (
	// readGrace is how long a WaitUntil whose context has ended still waits for its reads.
	readGrace = 100 * time.Millisecond

	// lastReadGrace is how long the close of a region waits for the last reads of its WaitUntil calls.
	lastReadGrace = time.Second
)

// gpuWords is what the WaitUntil calls of one region on a GPU share.
type gpuWords struct {
	memory mem.Buffer

	// turn holds a token while no read is under way. So a region has at most one read that has been given up.
	turn chan struct{}

	mu      sync.Mutex
	closing bool           // mu guards this. No call enters once it is set.
	calls   sync.WaitGroup // This counts the calls that have entered.

	beginning sync.Mutex    // It is held while a read begins, and while gone is closed.
	gone      chan struct{} // It is closed when the memory is the program's again.
}

func newGPUWords(memory mem.Buffer) *gpuWords {
	g := &gpuWords{memory: memory, turn: make(chan struct{}, 1), gone: make(chan struct{})}
	g.turn <- struct{}{}
	return g
}

// enter counts a call until leave. It reports false, and does nothing, if the region has closed.
func (g *gpuWords) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closing {
		g.calls.Add(1)
	}
	return !g.closing
}

func (g *gpuWords) leave() { g.calls.Done() }

// close lets the calls read their words once more, so that one whose signal has landed succeeds, and then
// ends all reading.
func (g *gpuWords) close() {
	g.mu.Lock()
	closed := g.closing
	g.closing = true
	g.mu.Unlock()
	if closed {
		return
	}
	left := make(chan struct{})
	go func() {
		g.calls.Wait()
		close(left)
	}()
	select {
	case <-left:
	case <-time.After(lastReadGrace):
	}
	g.beginning.Lock()
	defer g.beginning.Unlock()
	close(g.gone)
}

func (g *gpuWords) isGone() bool {
	select {
	case <-g.gone:
		return true
	default:
		return false
	}
}

// begin begins to read a condition's word. The caller has the turn.
func (g *gpuWords) begin(c proto.Condition) (*staging.Load, error) {
	g.beginning.Lock()
	defer g.beginning.Unlock()
	if g.isGone() {
		return nil, net.ErrClosed
	}
	return staging.BeginLoad(g.memory.Cut(c.Offset, c.Size))
}

// end waits for a read, and passes the turn on.
func (g *gpuWords) end(load *staging.Load) (uint64, error) {
	word, err := load.End()
	g.turn <- struct{}{}
	if g.isGone() { // The word may be of the memory's later contents.
		return 0, net.ErrClosed
	}
	return word, err
}

// wordReader makes the reads of one WaitUntil call.
type wordReader struct {
	words     *gpuWords
	condition proto.Condition
	giveUpAt  time.Time // It is zero until a read has found the context ended.
}

// read returns the word, and whether the condition holds.
func (r *wordReader) read(ctx context.Context) (word uint64, holds bool, err error) {
	g := r.words
	err = r.receive(ctx, g.turn)
	if err != nil {
		return 0, false, err
	}
	load, err := g.begin(r.condition)
	switch {
	case err != nil:
		g.turn <- struct{}{}
	case load.Spin():
		word, err = g.end(load)
	default:
		word, err = r.awaitSlow(ctx, load)
	}
	return word, err == nil && r.condition.Holds(word), err
}

// awaitSlow leaves a read to a goroutine, which ends it even if the caller gives it up.
func (r *wordReader) awaitSlow(ctx context.Context, load *staging.Load) (uint64, error) {
	var word uint64
	var failed error
	g, over := r.words, make(chan struct{})
	go func() {
		defer close(over)
		word, failed = g.end(load)
	}()
	err := r.receive(ctx, over)
	if err != nil {
		return 0, err
	}
	return word, failed
}

// receive receives from ready. It fails if the memory has gone, or if ctx has ended and readGrace has passed.
func (r *wordReader) receive(ctx context.Context, ready <-chan struct{}) error {
	select {
	case <-ready:
		return nil
	default:
	}
	ended := ctx.Done()
	var late <-chan time.Time
	for {
		select {
		case <-ready:
			return nil
		case <-r.words.gone:
			return net.ErrClosed
		case <-late:
			return errs.Context(ctx)
		case <-ended:
			if r.giveUpAt.IsZero() {
				r.giveUpAt = time.Now().Add(readGrace)
			}
			ended, late = nil, time.After(time.Until(r.giveUpAt))
		}
	}
}
