package weft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
)

// ClientConfig sets up a Client.
type ClientConfig struct {
	// FailFast has a call fail with the error of the latest dials if no address could be
	// reached. Otherwise it waits for a connection, until its context ends.
	FailFast bool

	// Ping asks the peer's node for a sign of life this often. A peer that sends nothing for
	// as long after that is lost, as one whose process is stopped would be. A busy handler does
	// not delay the answer. A dial has twice this time, which doubles after each round in which
	// it was too short, up to Config.HandshakeTimeout. Default never, at least 10ms.
	Ping time.Duration
}

const minPing = 10 * time.Millisecond

// Client makes calls to a service whose servers may restart. It keeps one endpoint, to the first of its
// addresses that it can reach. When that peer is lost, closes or shuts down, it dials the next. It pauses
// after each round of failed dials, for a time that doubles from 10 ms to 1 s.
//
// It repeats a call only if that was not started, and only because its peer has gone or is shutting
// down. So a call is handled at most once.
type Client struct {
	node      *Node
	addresses []string
	config    ClientConfig

	state atomic.Pointer[clientState]

	life   context.Context // It ends when the client or its node closes.
	end    context.CancelFunc
	tasks  sync.WaitGroup
	closed atomic.Bool

	mu       sync.Mutex
	closeErr error
}

// clientState is what a Client knows until changed is closed. With neither ep nor err, it is dialling.
type clientState struct {
	ep      *Endpoint
	retire  context.CancelFunc // It has the client give up ep.
	err     error              // The latest round of dials has failed with this.
	lasting bool               // No wait would cure err.
	changed chan struct{}
}

// NewClient returns a Client for the servers at these addresses, which are as for Dial. It dials
// in the background, and fails only if its arguments are bad or the node has closed.
func (n *Node) NewClient(cfg ClientConfig, addresses ...string) (*Client, error) {
	var err error
	switch {
	case len(addresses) == 0:
		err = errors.New("it needs an address")
	case cfg.Ping != 0 && (cfg.Ping < minPing || cfg.Ping > maxTimeout):
		err = fmt.Errorf("ClientConfig.Ping is %v, and must be from %v to %v", cfg.Ping, minPing, maxTimeout)
	case n.life.Err() != nil:
		err = net.ErrClosed
	}
	if err != nil {
		return nil, errs.Wrap("weft: new client", err)
	}
	c := &Client{node: n, addresses: slices.Clone(addresses), config: cfg}
	c.life, c.end = context.WithCancel(n.life)
	c.state.Store(&clientState{changed: make(chan struct{})})
	c.tasks.Go(c.keepConnected)
	return c, nil
}

// Call is Endpoint.Call on the client's endpoint.
func (c *Client) Call(ctx context.Context, id int, header []byte, payload, reply Buffer) (size int, err error) {
	err = c.attempt(ctx, func(ep *Endpoint) error {
		size, err = ep.Call(ctx, id, header, payload, reply)
		return err
	})
	return size, err
}

// CallAlloc is Endpoint.CallAlloc on the client's endpoint.
func (c *Client) CallAlloc(ctx context.Context, id int, header []byte, payload Buffer) (reply Reply, err error) {
	err = c.attempt(ctx, func(ep *Endpoint) error {
		reply, err = ep.CallAlloc(ctx, id, header, payload)
		return err
	})
	return reply, err
}

// CallFunc is Endpoint.CallFunc on the client's endpoint.
func (c *Client) CallFunc(
	ctx context.Context, id int, header []byte, payload Buffer, alloc Allocator,
) (reply Reply, err error) {
	err = c.attempt(ctx, func(ep *Endpoint) error {
		reply, err = ep.CallFunc(ctx, id, header, payload, alloc)
		return err
	})
	return reply, err
}

// attempt makes a call, and makes it again on the next endpoint for as long as it is not started.
func (c *Client) attempt(ctx context.Context, call func(*Endpoint) error) error {
	var spent *clientState
	for {
		s, err := c.await(ctx, spent)
		if err != nil {
			return err
		}
		err = call(s.ep)
		if err == nil || errors.Is(err, ErrMayHaveTakenEffect) || !endpointIsSpent(err) {
			return err
		}
		s.retire()
		spent = s
	}
}

func endpointIsSpent(err error) bool {
	return errors.Is(err, ErrShutdown) || errors.Is(err, ErrPeerLost) ||
		errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed)
}

// Endpoint returns the client's endpoint, for operations other than its calls. It waits for one as a call
// does. The client closes that endpoint when it is done, so ask again for each operation.
func (c *Client) Endpoint(ctx context.Context) (*Endpoint, error) {
	var spent *clientState
	for {
		s, err := c.await(ctx, spent)
		if err != nil {
			return nil, err
		}
		refusing := false
		s.ep.withLock(func() { refusing = s.ep.conn.Active.PeerRefuses() })
		if !refusing {
			return s.ep, nil
		}
		s.retire()
		spent = s
	}
}

// await returns a state that has an endpoint, and is not the spent one.
func (c *Client) await(ctx context.Context, spent *clientState) (*clientState, error) {
	for {
		s := c.state.Load()
		var err error
		switch {
		case c.life.Err() != nil:
			err = net.ErrClosed
		case s.ep != nil && s != spent:
			return s, nil
		case ctx.Err() != nil && s.err != nil:
			err = fmt.Errorf("%w, and the latest dials failed: %w", errs.Context(ctx), s.err)
		case ctx.Err() != nil:
			err = fmt.Errorf("%w while it was dialling", errs.Context(ctx))
		case s.lasting || c.config.FailFast:
			err = s.err
		}
		if err != nil {
			return nil, errs.Wrap("weft: client of "+strings.Join(c.addresses, ", "), err)
		}
		select {
		case <-s.changed:
		case <-ctx.Done():
		case <-c.life.Done():
		}
	}
}

// Close stops the dialling, and closes the client's endpoints as Endpoint.Close does. Calls that are
// under way fail with net.ErrClosed. Node.Close closes the node's clients too.
func (c *Client) Close() error {
	again := c.closed.Swap(true)
	c.end()
	c.tasks.Wait()
	if again {
		return errs.Wrap("weft: close client", net.ErrClosed)
	}
	return c.closeErr
}
