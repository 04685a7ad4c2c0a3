package cuda

import (
	"context"
	"errors"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// Op is an operation for Stream.Enqueue. Each function that returns one stands for the operation of the same
// name in package weft. An Op may be enqueued any number of times.
type Op struct {
	start  func(*weft.Request, weft.Buffer) error
	buf    weft.Buffer
	reads  bool // The operation reads buf, and does not write it.
	status *weft.Status

	// wait is set instead of start for an operation that has only a blocking form.
	wait func(context.Context) error

	// A snapshot describes the operation by formatting number with format.
	format string
	number uint64
}

func (op Op) named(format string, number uint64) Op {
	op.format, op.number = format, number
	return op
}

// Send sends buf as one message. Its place among the endpoint's messages is
// decided when it begins, not when it is enqueued.
func Send(ep *weft.Endpoint, tag weft.Tag, buf weft.Buffer) Op {
	start := func(r *weft.Request, buf weft.Buffer) error { return ep.StartSend(r, tag, buf) }
	return Op{start: start, buf: buf, reads: true}.named("send with tag %d", uint64(tag))
}

// Recv receives a message that m selects into buf. If status is not nil, it
// describes the message once Stream.Sync has returned.
func Recv(ep *weft.Endpoint, m weft.Match, buf weft.Buffer, status *weft.Status) Op {
	start := func(r *weft.Request, buf weft.Buffer) error { return ep.StartRecv(r, m, buf) }
	return Op{start: start, buf: buf, status: status}.named("receive for tag %d", uint64(m.Tag))
}

// Put copies buf to a region at offset.
func Put(to *weft.Remote, offset int, buf weft.Buffer) Op {
	start := func(r *weft.Request, buf weft.Buffer) error { return to.StartPut(r, offset, buf) }
	return Op{start: start, buf: buf, reads: true}.named("put at offset %d", uint64(offset))
}

// PutSignal is Put followed by a signal.
func PutSignal(to *weft.Remote, offset int, buf weft.Buffer, s weft.Signal) Op {
	start := func(r *weft.Request, buf weft.Buffer) error { return to.StartPutSignal(r, offset, buf, s) }
	return Op{start: start, buf: buf, reads: true}.named("put with a signal at offset %d", uint64(offset))
}

// Get fills buf from a region at offset.
func Get(from *weft.Remote, offset int, buf weft.Buffer) Op {
	start := func(r *weft.Request, buf weft.Buffer) error { return from.StartGet(r, offset, buf) }
	return Op{start: start, buf: buf}.named("get at offset %d", uint64(offset))
}

// WaitUntil waits until the word at offset meets the condition, as after a signal. Set c.From to the peer that
// is to write the word, or the wait goes on even if that peer dies.
func WaitUntil(in *weft.Region, offset int, c weft.Condition) Op {
	return Op{wait: func(ctx context.Context) error {
		_, err := in.WaitUntil(ctx, offset, c)
		return err
	}}.named("wait for the word at offset %d", uint64(offset))
}

var errZeroOp = errors.New("an Op is zero; make one with Send, Recv or the others")

// runOps starts ops in order, and returns when all have completed. The first error cancels the rest. Unlike an
// errgroup, it starts no goroutine for the last operation, or for one that is already complete.
func runOps(ctx context.Context, ops []Op) error {
	switch len(ops) {
	case 0:
		return nil
	case 1:
		var r weft.Request
		if err := ops[0].begin(ctx, &r); err != nil {
			return err
		}
		return ops[0].finish(ctx, &r)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var first error
	var once sync.Once
	fail := func(err error) {
		if err != nil {
			once.Do(func() { first = err })
			cancel()
		}
	}
	requests := make([]weft.Request, len(ops))
	for i, op := range ops {
		if err := op.begin(ctx, &requests[i]); err != nil {
			fail(err)
			ops = ops[:i]
			break
		}
	}
	var others sync.WaitGroup
	for i, op := range ops {
		if r := &requests[i]; i == len(ops)-1 || r.Done() {
			fail(op.finish(ctx, r))
		} else {
			others.Go(func() { fail(op.finish(ctx, r)) })
		}
	}
	others.Wait()
	return first
}

// begin starts op. It checks the context first, since starting the previous operation may have taken long.
func (op Op) begin(ctx context.Context, r *weft.Request) error {
	if err := errs.Context(ctx); err != nil || op.start == nil {
		return err
	}
	return op.start(r, op.buf)
}

// finish waits for op, and cancels it if the context ends. When it returns, op no longer uses its buffer.
func (op Op) finish(ctx context.Context, r *weft.Request) error {
	if op.start == nil {
		return op.wait(ctx)
	}
	st, err := r.Wait(ctx)
	if err != nil {
		// If Cancel ends the operation, keep the first error, which wraps the context's and so says more.
		r.Cancel()
		var final error
		st, final = r.Wait(ctx)
		if !errors.Is(final, context.Canceled) {
			err = final
		}
	}
	if op.status != nil {
		*op.status = st
	}
	return err
}
