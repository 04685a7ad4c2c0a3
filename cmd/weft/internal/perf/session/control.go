// Package session runs the cases of weft perf between a client and a server.
//
// The client sends each case to the server on a control endpoint. Both sides then connect a worker of
// package loops for each thread. The client measures, and sends the server the result.
//
// client.go and server.go have the two sides, and control.go their protocol. accept.go chooses the
// client among the server's callers, and checks its cases and results. heartbeat.go finds a peer that
// has stopped, ports.go exchanges the hosts' port counters, and limits.go keeps a side to what its user
// allows. examine.go has both sides of the protocol's other mode, which weft doctor uses.
package session

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	controlVersion = 3
	tagControl     = weft.Tag(0x70657266)
	maxMessage     = 256 << 10

	// stopTimeout is how long an interrupted run has to end cleanly.
	stopTimeout = time.Second

	// setupTimeout bounds the wait for a peer that is connecting.
	setupTimeout = 30 * time.Second
)

// message is one message on the control endpoint.
//
// For each case the client sends Case. For each of its threads the server then
// listens anew on the same port, with a new node, and sends Ticket; the client
// dials, and sends the ticket back as its first message. The client closes
// those endpoints when the case is over, and sends Result. To an optional case
// the server may instead answer Refusal, which is the end of that case. During a
// case the client may send AskClock, which the server answers with Clock.
//
// The last message of each side has Ports, and either side may be first to send
// its own. Until then, both send Alive.
type message struct {
	Version int             `json:"version"`
	Case    *perf.Case      `json:"case,omitempty"`
	Ticket  string          `json:"ticket,omitempty"`
	Refusal string          `json:"refusal,omitempty"`
	Result  *results.Result `json:"result,omitempty"`
	Stop    bool            `json:"stop,omitempty"`    // The sender was interrupted.
	Failure string          `json:"failure,omitempty"` // The sender has given up, for this reason.

	Solo     bool            `json:"solo,omitempty"`    // The client runs a case without the server.
	DialAt   *[]netip.Addr   `json:"dial_at,omitempty"` // With a Ticket, TCP must go to one of these.
	AskClock bool            `json:"ask_clock,omitempty"`
	Clock    *loops.CPUClock `json:"clock,omitempty"`
	Alive    bool            `json:"alive,omitempty"`
	Ports    *portReport     `json:"ports,omitempty"`

	// These are for an Examiner; see examine.go.
	Examine   bool    `json:"examine,omitempty"`
	CaseError *string `json:"verdict,omitempty"` // This is why the case failed at the server, or empty.
}

// role names a side in a message.
type role string

const (
	clientRole role = "client"
	serverRole role = "server"
)

func (r role) other() role {
	if r == clientRole {
		return serverRole
	}
	return clientRole
}

// control is an endpoint with a node of its own, so that the goroutine that
// waits on it has no effect on the measurement.
type control struct {
	ep   *weft.Endpoint
	buf  []byte
	last *message // This is the peer's last message, once it has come.

	// These are set by startHeartbeat.
	peer          role
	patience      time.Duration // A wait for a message fails after this much silence, unless it is zero.
	stopHeartbeat func()
}

func newControl(ep *weft.Endpoint) *control {
	return &control{ep: ep, buf: make([]byte, maxMessage), stopHeartbeat: func() {}}
}

func (c *control) send(ctx context.Context, msg message) error {
	msg.Version = controlVersion
	return jsonmsg.Send(ctx, c.ep, tagControl, msg)
}

// recv returns the peer's next message that is not a heartbeat. A message with a Failure is returned
// as a peerError.
func (c *control) recv(ctx context.Context) (message, error) {
	for {
		msg, err := c.recvAny(ctx)
		if msg.Ports != nil {
			c.last = &msg
		}
		if err != nil || !msg.Alive {
			return msg, err
		}
	}
}

// recvAny receives one message. It matches any tag, so that a peer which is not weft perf is found out.
func (c *control) recvAny(ctx context.Context) (message, error) {
	ctx, cancel := c.untilSilence(ctx)
	defer cancel()
	var msg message
	tag, err := jsonmsg.Recv(ctx, c.ep, weft.Match{Ignore: weft.AllBits}, c.buf, &msg)
	switch {
	case errors.Is(err, jsonmsg.ErrMalformed), err == nil && tag != tagControl:
		return message{}, fmt.Errorf("%s is not weft perf", c.ep.RemoteAddr())
	case err != nil && errors.As(context.Cause(ctx), new(silenceError)):
		return msg, context.Cause(ctx)
	case err != nil:
		return msg, err
	case msg.Version != controlVersion:
		const format = "the peer speaks version %d of weft perf's protocol, and this side %d"
		return msg, fmt.Errorf(format, msg.Version, controlVersion)
	case msg.Failure != "":
		return msg, peerError(wire.Printable(msg.Failure))
	}
	return msg, nil
}

// peerError is the reason that the other side gave for giving up.
type peerError string

func (f peerError) Error() string { return "the other side failed: " + string(f) }

// finish tells the peer how the run ended, and closes the endpoint. It drops its own errors, since the
// run's outcome is what the caller reports.
func (c *control) finish(err error) {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	c.stopHeartbeat()
	if err != nil {
		_ = c.send(ctx, outcomeMessage(err))
	}
	defer context.AfterFunc(ctx, c.ep.Abort)()
	_ = c.ep.Close()
}

// outcomeMessage returns the message that tells how a run has ended.
func outcomeMessage(err error) message {
	switch {
	case err == nil:
		return message{}
	case errors.Is(err, perf.ErrInterrupted):
		return message{Stop: true}
	}
	return message{Failure: err.Error()}
}

// afterStop returns a context that ends some periods of stopTimeout after stop does.
func afterStop(stop context.Context, periods time.Duration) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(context.Background())
	forget := context.AfterFunc(stop, func() {
		time.AfterFunc(periods*stopTimeout, func() { cancel(perf.ErrInterrupted) })
	})
	return ctx, func(cause error) { forget(); cancel(cause) }
}
