package control

import (
	"context"
	"errors"
	"fmt"
)

// A Call describes a collective call: its kind in the top 4 bits, its root in the next 19, and its size in the
// rest. It is the tag of the call's messages, so ranks that are in different calls find that out.
type Call uint64

// These are the kinds of Call.
const (
	Barrier Call = (iota + 1) << 60
	Broadcast
	AllGather
	Allocate

	kindMask  Call = 15 << 60
	rootShift      = 41
	sizeMask       = 1<<rootShift - 1
)

func (c Call) String() string {
	switch size := uint64(c & sizeMask); c & kindMask {
	case Barrier:
		return "a barrier"
	case Broadcast:
		return fmt.Sprintf("a broadcast of %d bytes from rank %d", size, uint64(c&^kindMask>>rootShift))
	case AllGather:
		return fmt.Sprintf("an all-gather of %d bytes", size)
	case Allocate:
		return fmt.Sprintf("an allocation of %d bytes", size)
	default:
		return "a call of an unknown kind"
	}
}

// WithSize adds the size of its buffer, in bytes, to a kind of call.
func (c Call) WithSize(size int) Call { return c | Call(size)&sizeMask }

// WithRoot adds its root to a call.
func (c Call) WithRoot(root int) Call { return c | Call(root)<<rootShift }

// RunCall counts a collective call and runs it, unless the job has failed. The context of run also ends when
// the job fails. An *Error from run fails the job. Only one call may be under way at a time.
func (ctl *Client) RunCall(ctx context.Context, c Call, run func(context.Context) error) error {
	if err := ctl.enter(c); err != nil {
		return err
	}
	defer ctl.inside.Store(false)
	watched, stop := mergeContexts(ctx, ctl.callCtx)
	defer stop()
	err := run(watched)
	if e, ok := errors.AsType[*Error](err); ok {
		return ctl.FailCall(ctx, e)
	}
	return err
}

// enter counts a collective call, unless the job has failed.
func (ctl *Client) enter(c Call) error {
	ctl.mu.Lock()
	defer ctl.mu.Unlock()
	if ctl.health.Err() == nil {
		ctl.entered, ctl.call = ctl.entered+1, c
		ctl.inside.Store(true)
		ctl.checkLastRecord()
	}
	return ctl.Failure(nil)
}

// Watch returns a context that ends with ctx, or when the job fails or this rank closes.
func (ctl *Client) Watch(ctx context.Context) (_ context.Context, stop func()) {
	return mergeContexts(ctx, ctl.health)
}

// mergeContexts returns a context that ends when the caller's or the job's does.
func mergeContexts(caller, job context.Context) (_ context.Context, stop func()) {
	if caller.Done() == nil {
		return job, func() {}
	}
	both, cancel := context.WithCancel(caller)
	unhook := context.AfterFunc(job, cancel)
	return both, func() {
		unhook()
		cancel()
	}
}
