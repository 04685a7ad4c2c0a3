package weft

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// This file has the receives whose memory is allocated when the size is known. Each is a claim, an
// allocation under no lock, and a receive of the claimed message.

// RecvAlloc is RecvMatch into a new slice of the message's length, which the caller owns.
// The slice is nil after an error.
//
// If the message is over 1 GiB, or the process has no room for it, the error matches ErrLimit and
// has an AllocError, which holds the message. The length is the peer's choice, so use RecvFunc to
// set a lower limit for a peer that you do not trust.
func (ep *Endpoint) RecvAlloc(ctx context.Context, m Match) ([]byte, Status, error) {
	return recvAlloc(ctx, ep, m)
}

// RecvAlloc is Endpoint.RecvAlloc for a message from any peer. It treats peers as Node.Recv does.
func (n *Node) RecvAlloc(ctx context.Context, m Match) ([]byte, Status, error) {
	return recvAlloc(ctx, n, m)
}

// RecvFunc is RecvMatch into the buffer that alloc returns for the message's length. It calls alloc
// at most once, and the buffer is the caller's again when it returns, with or without an error.
// A buffer that is too short truncates the message, so an empty one drops it.
//
// If alloc refuses, the error wraps alloc's in an AllocError, which holds the message. If alloc
// panics, or refuses after the context has ended, the message is left for the next receive.
func (ep *Endpoint) RecvFunc(ctx context.Context, m Match, alloc Allocator) (Status, error) {
	return recvFunc(ctx, ep, m, alloc)
}

// RecvFunc is Endpoint.RecvFunc for a message from any peer. It treats peers as Node.Recv does.
func (n *Node) RecvFunc(ctx context.Context, m Match, alloc Allocator) (Status, error) {
	return recvFunc(ctx, n, m, alloc)
}

// AllocError is in the error of a RecvAlloc or RecvFunc that got no memory for its message.
// Find it with errors.As. The message stays claimed, so it is not lost, and the next receive
// goes on to the next message. End the claim, or close the endpoint.
type AllocError struct {
	Claim *Claim
	Err   error // This says why there was no memory.
}

// Error describes the message, the cause and the cure.
func (e *AllocError) Error() string {
	return fmt.Sprintf("no memory for a message of %d bytes with tag %d: %v; "+
		"it stays claimed, so receive, discard or release AllocError.Claim", e.Claim.Len, e.Claim.Tag, e.Err)
}

// Unwrap returns Err.
func (e *AllocError) Unwrap() error { return e.Err }

func recvAlloc(ctx context.Context, from claimer, m Match) ([]byte, Status, error) {
	var data []byte
	st, err := recvFunc(ctx, from, m, func(size int) (_ Buffer, err error) {
		data, err = allocate(size)
		return Bytes(data), err
	})
	if err != nil {
		return nil, st, err
	}
	return data, st, nil
}

var errNoAllocator = errors.New("weft: receive: the Allocator is nil")

func recvFunc(ctx context.Context, from claimer, m Match, alloc Allocator) (Status, error) {
	if alloc == nil {
		return Status{}, errNoAllocator
	}
	c := getClaim()
	defer putClaim(c)
	if err := from.claim(ctx, m, proto.Recv, c); err != nil {
		return Status{}, err
	}
	ep := c.Peer
	buf, err := alloc(c.Len)
	switch {
	case err == nil:
		// The context may have ended by now. Were that to stop the receive, a loop whose deadline is shorter
		// than the allocation would never get its message.
		return c.recv(ctx, ep, buf)
	case ctx.Err() != nil:
		return Status{}, failure(proto.Recv, ep.conn, errs.Context(ctx))
	}
	ep.withLock(func() { ep.conn.KeepClaimed(&c.claimed) })
	// This is not failure, since a loss that the Allocator's error tells of is not this peer's.
	return c.Status, errs.Wrap("weft: receive from "+ep.String(), &AllocError{Claim: c, Err: err})
}

var spareClaims = sync.Pool{New: func() any { return new(Claim) }}

// getClaim returns a Claim for the first half of a receive.
func getClaim() *Claim {
	c := spareClaims.Get().(*Claim)
	c.claimed.Allocating = true
	return c
}

// putClaim releases any message that c still holds and keeps c for reuse, unless the program has been given c.
func putClaim(c *Claim) {
	if c.claimed.Allocating {
		c.Release()
		*c = Claim{}
		spareClaims.Put(c)
	}
}
