package weft

import (
	"errors"
	"io"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/diag/loss"
	"github.com/weftcomm/weft/internal/proto"
)

// The errors of this package. Calls wrap them, so test with errors.Is.
var (
	// ErrTruncated means that a message was longer than its receive's buffer.
	// The buffer holds its start, Status.Len is its full length, and the rest
	// is dropped. The sender sees no error.
	ErrTruncated = proto.ErrTruncated

	// ErrPeerLost means that the peer died, aborted, went silent or broke the
	// protocol. The endpoint is of no further use, except that small messages
	// which had arrived can still be received.
	ErrPeerLost = proto.ErrPeerLost

	// ErrInterrupted means that a message going by rendezvous had met its receive
	// when its sender cancelled. It is not delivered, and the buffer of its receive holds
	// nothing of use. Later messages are unharmed. It means the same of Message.Fetch and
	// Message.Payload, and of a one-sided operation that a device had to give up.
	ErrInterrupted = proto.ErrInterrupted

	// ErrMayHaveTakenEffect comes beside the cause in the error of a send, an active message,
	// a call, a reply, a put or an atomic operation. It means that the peer's program may
	// see the operation all the same, in part or in full. If the error does not match it,
	// the operation had no effect, and is safe to repeat. A probe, or a receive into an
	// empty buffer, may still have shown the tag and the length of such a message.
	ErrMayHaveTakenEffect = proto.ErrMayHaveTakenEffect

	// ErrLimit means that a call was refused because it would pass a stated
	// limit, which the error names. Nothing was sent or received. Endpoint.Close
	// has its own meaning for it.
	ErrLimit = proto.ErrLimit

	// ErrAccess means that a one-sided operation lay outside its region, lacked
	// the right, or named a word that is not aligned. Nothing was done.
	ErrAccess = proto.ErrAccess

	// ErrKeyRefused means that a key names no open region of the peer's: the
	// region has closed, its owner has restarted, or it is not a key at all.
	ErrKeyRefused = proto.ErrKeyRefused

	// ErrNoHandler means that the peer had no handler for an active message's
	// id, and dropped it.
	ErrNoHandler = proto.ErrNoHandler

	// ErrShutdown means that a call or an active message was refused because the peer is
	// shutting down or closing. It was not started, and is safe to repeat elsewhere.
	ErrShutdown = proto.ErrShutdown

	// ErrAbandoned means that nobody waits for a reply: the caller's context has ended, it has
	// refused the reply, or it has closed or is lost. It is also the context.Cause of its handler.
	ErrAbandoned = proto.ErrAbandoned

	// ErrCredentials means that a Dial failed because one side did not accept the
	// other's secret or certificate, or because only one side has them.
	ErrCredentials = auth.ErrRefused
)

var actions = [...]string{
	proto.Send:        "send to",
	proto.SendSync:    "synchronous send to",
	proto.Recv:        "receive from",
	proto.Claim:       "claim of a message from",
	proto.Probe:       "probe of",
	proto.Flush:       "flush to",
	proto.Fence:       "fence to",
	proto.Attach:      "attach to a region of",
	proto.Put:         "put to",
	proto.Get:         "get from",
	proto.Atomic:      "atomic operation on",
	proto.FetchAtomic: "atomic operation on",
	proto.Watch:       "wait for a write by",
	proto.Active:      "active message to",
	proto.Call:        "call to",
	proto.Reply:       "reply to",
	proto.Fetch:       "fetch of a payload from",
}

// failure names the operation, the peer and the path. c is nil for any peer.
func failure(kind proto.Kind, c *proto.Conn, err error) error {
	if err == io.EOF { //nolint:errorlint // only the bare value stays bare
		return err
	}
	if c == nil {
		return errs.Wrap("weft: "+actions[kind]+" any peer", err)
	}
	reportLoss(c.Owner, err)
	return errs.Wrap("weft: "+actions[kind]+" "+c.Owner.String(), err)
}

// reportLoss tells the endpoint's job, if it has one, of a lost peer. The program may exit on the error.
func reportLoss(endpoint any, err error) {
	if errors.Is(err, ErrPeerLost) {
		loss.Report(endpoint)
	}
}

// failed is failure for an error that may be nil.
func failed(kind proto.Kind, c *proto.Conn, err error) error {
	if err == nil {
		return nil
	}
	return failure(kind, c, err)
}
