package perf

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/wire"
)

// ErrInterrupted means that a signal stopped the run, on either side.
var ErrInterrupted = errors.New("interrupted")

const (
	controlVersion = 2
	tagControl     = weft.Tag(0x70657266)
	maxNotice      = 256 << 10

	// grace is how long an interrupted run has to end in good order.
	grace = time.Second

	// setupTimeout bounds the wait for a peer that is connecting.
	setupTimeout = 30 * time.Second
)

// notice is one message on the control endpoint.
//
// For each case the client sends Case. For each of its threads the server then
// listens anew on the same port, with a new node, and sends Ticket; the client
// dials, and sends the ticket back as its first message. The client closes
// those endpoints when the case is over, and sends Result. To an optional case
// the server may instead answer Refusal, which is the end of that case.
type notice struct {
	Version int     `json:"version"`
	Case    *Case   `json:"case,omitempty"`
	Ticket  string  `json:"ticket,omitempty"`
	Refusal string  `json:"refusal,omitempty"`
	Result  *Result `json:"result,omitempty"`
	Stop    bool    `json:"stop,omitempty"`    // the sender was interrupted
	Failure string  `json:"failure,omitempty"` // the sender has given up

	// See examine.go.
	Examine bool    `json:"examine,omitempty"`
	Verdict *string `json:"verdict,omitempty"` // why the case failed at the server, or empty
}

// control is an endpoint with a node of its own, so that the goroutine that
// waits on it has no effect on the measurement.
type control struct {
	ep  *weft.Endpoint
	buf []byte
}

func newControl(ep *weft.Endpoint) *control { return &control{ep, make([]byte, maxNotice)} }

func (c *control) tell(ctx context.Context, n notice) error {
	n.Version = controlVersion
	body, err := json.Marshal(n)
	if err != nil {
		return err
	}
	return c.ep.Send(ctx, tagControl, weft.Bytes(body))
}

func (c *control) hear(ctx context.Context) (notice, error) {
	var n notice
	st, err := c.ep.RecvMatch(ctx, weft.Match{Ignore: weft.AllBits}, weft.Bytes(c.buf))
	switch {
	case err != nil:
		return n, err
	case st.Tag != tagControl || json.Unmarshal(c.buf[:st.Len], &n) != nil:
		return n, fmt.Errorf("%s is not weft perf", c.ep.RemoteAddr())
	case n.Version != controlVersion:
		return n, fmt.Errorf("the peer speaks version %d of weft perf's protocol, and this side %d", n.Version, controlVersion)
	case n.Failure != "":
		return n, peerError(wire.Printable(n.Failure))
	}
	return n, nil
}

// peerError is the reason that the other side gave for giving up.
type peerError string

func (f peerError) Error() string { return "the other side failed: " + string(f) }

// finish tells the peer how the run ended. The run's own outcome is the news,
// so errors from here on are dropped.
func (c *control) finish(err error) {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	if errors.Is(err, ErrInterrupted) {
		_ = c.tell(ctx, notice{Stop: true})
	} else if err != nil {
		_ = c.tell(ctx, notice{Failure: err.Error()})
	}
	defer context.AfterFunc(ctx, c.ep.Abort)()
	_ = c.ep.Close()
}

// afterGrace returns a context that ends a grace period after stop does.
func afterGrace(stop context.Context, periods time.Duration) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(context.Background())
	forget := context.AfterFunc(stop, func() {
		time.AfterFunc(periods*grace, func() { cancel(ErrInterrupted) })
	})
	return ctx, func(cause error) { forget(); cancel(cause) }
}

// crew is the nodes and lanes of one case.
type crew struct {
	nodes []*weft.Node
	lanes []*lane
}

func (c *crew) open(cfg weft.Config) (*weft.Node, error) {
	cfg.CloseTimeout = grace
	node, err := weft.Open(cfg)
	if err == nil {
		c.nodes = append(c.nodes, node)
	}
	return node, err
}

// dismiss frees everything. Nothing is on its way if the case succeeded.
func (c *crew) dismiss(failed bool) {
	for _, l := range c.lanes {
		if failed {
			l.ep.Abort()
		}
	}
	for _, n := range c.nodes {
		_ = n.Close()
	}
	for _, l := range c.lanes {
		l.free()
	}
}

// each runs work for every lane at once. The first error ends the others.
func (c *crew) each(ctx context.Context, work func(context.Context, int, *lane) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs := make(chan error, len(c.lanes))
	for i, l := range c.lanes {
		go func() { errs <- work(ctx, i, l) }()
	}
	var first error
	for range c.lanes {
		if err := <-errs; err != nil && first == nil {
			first = err
			cancel()
		}
	}
	return first
}
