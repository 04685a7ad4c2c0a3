package weft

import (
	"fmt"
	"log/slog"
	"sync"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Payload returns the payload, which is valid until the handler returns. One that was
// too large to come with its header is fetched by the first call, into memory that Weft
// allocates. To pick the memory, or to set a deadline, use Fetch instead.
//
// It returns nil if that fetch fails, and then the sender has an error too, and Err says why:
// the sender gave up or was lost, sent nothing for Config.PeerTimeout, or sent over 1 GiB.
// It is also nil once Fetch has taken a large payload, which moves only once.
func (m Message) Payload() []byte {
	if d := m.delivery(); !d.Announced() {
		return d.Payload()
	}
	payload, _ := m.hold(false)
	return payload
}

// Err returns why Payload is nil, or nil if it is not. It fetches the payload as Payload does.
func (m Message) Err() error {
	if !m.delivery().Announced() {
		return nil
	}
	_, err := m.hold(true)
	return err
}

// heldPayload is what Payload has fetched for the message that a handler is working on.
type heldPayload struct {
	mu       sync.Mutex // It is taken before the endpoint's lock.
	tried    bool
	bytes    []byte
	err      error
	reported bool // The handler has been given err.
}

// hold fetches an announced payload, once.
func (m Message) hold(reportsError bool) ([]byte, error) {
	held := m.inbox.Owner.(*heldPayload)
	held.mu.Lock()
	defer held.mu.Unlock()
	if !held.tried {
		held.tried = true
		held.bytes, held.err = m.fetchWhole()
		held.err = failed(proto.Fetch, m.Peer.conn, held.err)
	}
	held.reported = held.reported || reportsError
	return held.bytes, held.err
}

var errStalled = fmt.Errorf("%w: no bytes came for Config.PeerTimeout", ErrInterrupted)

func (m Message) fetchWhole() ([]byte, error) {
	ep := m.Peer
	payload, refusal, err := allocatePayload(m.Len())
	ep.member.Lock()
	defer ep.unlock()
	ep.conn.Active.Require(m.ticket(), refusal)
	if err != nil {
		return nil, err
	}
	op := ep.getOp()
	defer ep.putOp(op)
	if err := ep.conn.Active.FetchToHold(op, m.ticket(), mem.Bytes(payload)); err != nil {
		return nil, err
	}
	if op.Pending() && !ep.awaitWhileMoving(op, op.WhileBytesCome(ep.node.config.PeerTimeout)) {
		ep.conn.Cancel(op, errStalled)
	}
	if op.Err != nil {
		return nil, op.Err
	}
	ep.conn.Active.Hold(m.ticket(), payload)
	return payload, nil
}

// allocatePayload also returns what the sender is to be told if the handler never gets the bytes.
func allocatePayload(size int) ([]byte, wire.Refusal, error) {
	payload, err := allocate(size)
	switch {
	case size > wire.MaxHeld:
		return nil, wire.TooLarge, proto.PayloadTooLarge(size)
	case err != nil:
		return nil, wire.NoMemory, err
	}
	return payload, wire.Stalled, nil
}

// releasePayload follows the return of a handler whose message was announced. A handler that took a nil
// Payload, and neither asked why nor used Fetch, may have stored it. So that is logged.
func releasePayload(in *proto.Inbox, logger *slog.Logger, id int) {
	held := in.Owner.(*heldPayload)
	held.mu.Lock()
	defer held.mu.Unlock()
	if held.err != nil && !held.reported && in.Fetched.Load() != in.Current.Serial {
		logger.Warn("weft: a handler got a nil Payload and did not check Message.Err",
			"id", id, "err", held.err)
	}
	held.tried, held.bytes, held.err, held.reported = false, nil, nil, false
}
