package hosts

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// large is the size of a transfer that is not copied, and is striped about evenly over up to eight rails.
const large = 280<<10 - 17

// messageSizes has messages that are inline, of one packet, of several, and zero-copy.
var messageSizes = []int{8, large, 100, 5000, rig.Eager, 0, rig.Eager + 1, 3000}

const (
	keyTag weft.Tag = iota
	dataTag
)

// These are the ids of the handlers.
const (
	echoCall = iota
	roundCall
	stateCall
)

// side is one host's end of the traffic, which is the same in both directions.
type side struct {
	node   *weft.Node
	ep     *weft.Endpoint
	remote *weft.Remote // This is the other side's region.
	rounds int
	ready  chan struct{} // It is closed once ep and remote are set.
}

// state is what a side knows of its endpoint.
type state struct {
	Path weft.Path
	RDMA weft.RDMAStats

	Netdevs map[string]string // These are the rails' network interfaces, by the rails' names.
}

func openSide(secret string) (*side, error) {
	node, err := weft.Open(weft.Config{Secret: weft.Secret(secret)})
	if err != nil {
		return nil, err
	}
	s := &side{node: node, ready: make(chan struct{})}
	return s, errors.Join(
		node.Serve(echoCall, 0, answerEcho), node.Serve(roundCall, 0, s.answerRound), node.Serve(stateCall, 0, answerState))
}

// begin has the two sides attach each other's regions.
func (s *side) begin(ctx context.Context, ep *weft.Endpoint) error {
	region, err := s.node.Allocate(large, rig.AllRights)
	if err != nil {
		return err
	}
	if err := ep.Send(ctx, keyTag, weft.Bytes(region.Key())); err != nil {
		return err
	}
	key, _, err := ep.RecvAlloc(ctx, weft.Match{Tag: keyTag})
	if err != nil {
		return err
	}
	if s.remote, err = ep.Attach(ctx, key); err != nil {
		return err
	}
	s.ep = ep
	close(s.ready)
	return nil
}

func answerEcho(ctx context.Context, in *weft.Incoming) error {
	payload, err := in.Payload(ctx)
	if err != nil {
		return err
	}
	return in.Reply(ctx, weft.Bytes(payload))
}

func (s *side) answerRound(ctx context.Context, in *weft.Incoming) error {
	select {
	case <-s.ready:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := s.round(ctx); err != nil {
		return fmt.Errorf("on the second host: %w", err)
	}
	return in.Reply(ctx, weft.Bytes(nil))
}

func stateOf(ep *weft.Endpoint) state {
	s := state{ep.Path(), ep.Stats().RDMA, map[string]string{}}
	for _, rail := range s.Path.Rails {
		if p, ok := parsePort(rail.Name); ok {
			s.Netdevs[rail.Name] = p.findNetdev()
		}
	}
	return s
}

func answerState(ctx context.Context, in *weft.Incoming) error {
	text, err := json.Marshal(stateOf(in.Peer))
	if err != nil {
		return err
	}
	return in.Reply(ctx, weft.Bytes(text))
}

// exchange has both sides run a round.
func (s *side) exchange(ctx context.Context) error {
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error { return s.round(ctx) })
	g.Go(func() error {
		_, err := s.ep.CallAlloc(ctx, roundCall, nil, weft.Bytes(nil))
		return err
	})
	return g.Wait()
}

// round runs operations of every kind at once, and checks that each takes effect once, in order and with its own
// bytes. The other side must run its round at the same time.
func (s *side) round(ctx context.Context) error {
	n := s.rounds
	s.rounds++
	g, ctx := errgroup.WithContext(ctx)
	for _, part := range []func(context.Context, int) error{s.send, s.receive, s.access, s.call} {
		g.Go(func() error { return part(ctx, n) })
	}
	if err := g.Wait(); err != nil {
		return fmt.Errorf("round %d: %w", n, err)
	}
	return nil
}

func message(round, i int) []byte { return rig.Payload(round*len(messageSizes)+i, messageSizes[i]) }

func (s *side) send(ctx context.Context, round int) error {
	var sends []*weft.Request
	for i := range messageSizes {
		sends = append(sends, new(weft.Request))
		if err := s.ep.StartSend(sends[i], dataTag, weft.Bytes(message(round, i))); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, sends...)
}

func (s *side) receive(ctx context.Context, round int) error {
	got := make([]byte, large)
	for i, size := range messageSizes {
		st, err := s.ep.Recv(ctx, dataTag, weft.Bytes(got))
		if err != nil {
			return err
		}
		if !bytes.Equal(got[:st.Len], message(round, i)) {
			return fmt.Errorf("message %d, of %d bytes, came as %d other bytes", i, size, st.Len)
		}
	}
	return nil
}

// access makes a native put and a native get.
func (s *side) access(ctx context.Context, round int) error {
	want, got := rig.Payload(round, large), make([]byte, large)
	err := errors.Join(s.remote.Put(ctx, 0, weft.Bytes(want)), s.ep.Fence(ctx), s.remote.Get(ctx, 0, weft.Bytes(got)))
	if err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("a get found other bytes than were put")
	}
	return nil
}

func (s *side) call(ctx context.Context, round int) error {
	for _, size := range []int{40, rig.Eager + 9} {
		want, got := rig.Payload(round, size), make([]byte, size)
		n, err := s.ep.Call(ctx, echoCall, nil, weft.Bytes(want), weft.Bytes(got))
		if err != nil {
			return err
		}
		if !bytes.Equal(got[:n], want) {
			return fmt.Errorf("a call of %d bytes was answered with %d other bytes", size, n)
		}
	}
	return nil
}
