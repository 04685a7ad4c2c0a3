package cuda

import (
	"context"
	"errors"
	"sync"

	"github.com/weftcomm/weft"
)

// Op is an operation for Stream.Enqueue. It is the operation of package weft of
// the same name, and may be enqueued any number of times.
type Op struct {
	start  func(*weft.Request, weft.Buffer) error
	buf    weft.Buffer
	reads  bool // buf is a source
	status *weft.Status

	// wait takes the place of start for an operation that has no such form.
	wait func(context.Context) error

	// These describe it in a snapshot.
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
	return Op{start: func(r *weft.Request, buf weft.Buffer) error { return ep.StartSend(r, tag, buf) }, buf: buf, reads: true}.
		named("send with tag %d", uint64(tag))
}

// Recv receives a message that m selects into buf. If status is not nil, it
// describes the message once Stream.Sync has returned.
func Recv(ep *weft.Endpoint, m weft.Match, buf weft.Buffer, status *weft.Status) Op {
	return Op{start: func(r *weft.Request, buf weft.Buffer) error { return ep.StartRecv(r, m, buf) }, buf: buf, status: status}.
		named("receive for tag %d", uint64(m.Tag))
}

// Put copies buf to a region at offset.
func Put(to *weft.Remote, offset int, buf weft.Buffer) Op {
	return Op{start: func(r *weft.Request, buf weft.Buffer) error { return to.StartPut(r, offset, buf) }, buf: buf, reads: true}.
		named("put at offset %d", uint64(offset))
}

// PutSignal is Put and then a signal, whose word is in host memory.
func PutSignal(to *weft.Remote, offset int, buf weft.Buffer, s weft.Signal) Op {
	return Op{start: func(r *weft.Request, buf weft.Buffer) error { return to.StartPutSignal(r, offset, buf, s) }, buf: buf, reads: true}.
		named("put with a signal at offset %d", uint64(offset))
}

// Get fills buf from a region at offset.
func Get(from *weft.Remote, offset int, buf weft.Buffer) Op {
	return Op{start: func(r *weft.Request, buf weft.Buffer) error { return from.StartGet(r, offset, buf) }, buf: buf}.
		named("get at offset %d", uint64(offset))
}

// WaitUntil waits for a signal: until the word at offset meets the condition. Set
// c.From, or the death of the peer that is to write it does not end the wait.
func WaitUntil(in *weft.Region, offset int, c weft.Condition) Op {
	return Op{wait: func(ctx context.Context) error {
		_, err := in.WaitUntil(ctx, offset, c)
		return err
	}}.named("wait for the word at offset %d", uint64(offset))
}

var errZeroOp = errors.New("an Op is zero; make one with Send, Recv or the others")

// perform starts ops in order, and returns when all are over. The first error
// cancels the rest.
func perform(ctx context.Context, ops []Op) error {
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

// begin looks at the context, since the operation before may have been held up for long.
func (op Op) begin(ctx context.Context, r *weft.Request) error {
	if err := ctx.Err(); err != nil || op.start == nil {
		return err
	}
	return op.start(r, op.buf)
}

// finish returns when op has let go of its buffer.
func (op Op) finish(ctx context.Context, r *weft.Request) error {
	if op.start == nil {
		return op.wait(ctx)
	}
	st, err := r.Wait(ctx)
	if err != nil {
		// Wait's error has the context's, which says more than that of Cancel.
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
