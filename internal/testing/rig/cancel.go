package rig

import (
	"context"
	"errors"
	"runtime/debug"
	"time"

	"github.com/weftcomm/weft"
)

// ImpatientReceive is one try at a receive, which is given up after the limit.
type ImpatientReceive func(r *Rig, n *weft.Node, ep *weft.Endpoint, buf []byte, d time.Duration) (weft.Status, error)

// ImpatientReceives has one for each way to give a receive up.
var ImpatientReceives = map[string]ImpatientReceive{
	"deadline": func(r *Rig, _ *weft.Node, ep *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		ctx, cancel := context.WithTimeout(r.Ctx, limit)
		defer cancel()
		return ep.Recv(ctx, 1, weft.Bytes(buf))
	},
	"any peer": func(r *Rig, n *weft.Node, _ *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		ctx, cancel := context.WithCancel(r.Ctx)
		defer time.AfterFunc(limit, cancel).Stop()
		defer cancel()
		return n.Recv(ctx, AnyTag, weft.Vector(buf[:1000], buf[1000:]))
	},
	"request": func(r *Rig, _ *weft.Node, ep *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		var req weft.Request
		r.OK(ep.StartRecv(&req, weft.Match{Tag: 1}, weft.Bytes(buf)))
		ctx, cancel := context.WithTimeout(r.Ctx, limit)
		defer cancel()
		_, _ = req.Wait(ctx) // The second Wait has the outcome.
		req.Cancel()
		return req.Wait(r.Ctx)
	},
}

// GaveUp reports whether an operation ended by its context or by Cancel.
func GaveUp(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// SpoilSome overwrites a buffer that a receive has given back, as its owner may.
func SpoilSome(buf []byte) {
	for i := 0; i < len(buf); i += 4099 {
		buf[i] = Poison
	}
}

// Insist repeats a receive until it ends for another reason than its context.
func (r *Rig) Insist(buf []byte, try func(limit time.Duration) (weft.Status, error)) (weft.Status, error) {
	r.Helper()
	for tries := 1; ; tries++ {
		st, err := try(time.Duration(1+tries%7) * 50 * time.Microsecond)
		if !GaveUp(err) || r.Ctx.Err() != nil {
			return st, err
		}
		if st != (weft.Status{}) || errors.Is(err, weft.ErrInterrupted) {
			r.Fatalf("a receive that consumed nothing gave %+v and %v", st, err)
		}
		SpoilSome(buf[:min(len(buf), Large)])
	}
}

// OutcomeOrFault returns the error of f, or else the fault in memory that f panics with.
func OutcomeOrFault(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = p.(interface {
				error
				Addr() uintptr
			})
		}
	}()
	return f()
}
