package perf

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"runtime"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/wire"
)

type server struct {
	address string
	control *control
	report  func(Result)
}

// Serve listens at address, says where, and serves one client's run. It
// reports the results that the client sends. When ctx ends it has the client
// stop, and returns ErrInterrupted.
func Serve(ctx context.Context, address string, listening func(net.Addr), report func(Result)) (err error) {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	listener, err := node.Listen(address)
	if err != nil {
		return err
	}
	listening(listener.Addr())
	ep, err := listener.Accept(ctx)
	if err != nil {
		return ErrInterrupted // nothing else ends it
	}
	if err := listener.Close(); err != nil {
		return err
	}
	s := &server{address: listener.Addr().String(), control: newControl(ep), report: report}
	defer func() { s.control.finish(err) }()

	// The client needs its own grace period, and time to send its result.
	hard, abandon := afterGrace(ctx, 2)
	defer abandon(nil)
	defer context.AfterFunc(ctx, func() { _ = s.control.tell(hard, notice{Stop: true}) })()
	if err = s.run(hard); ctx.Err() != nil {
		return ErrInterrupted
	}
	return err
}

func (s *server) run(ctx context.Context) error {
	for {
		n, err := s.control.hear(ctx)
		if err == nil && n.Case != nil {
			n, err = s.host(ctx, *n.Case)
		}
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case n.Stop:
			return ErrInterrupted
		case n.Result != nil:
			s.report(printable(*n.Result))
		}
	}
}

// host serves a case until the client's next notice, which it returns.
func (s *server) host(ctx context.Context, c Case) (notice, error) {
	p, err := c.plan()
	if err != nil {
		return notice{}, err
	}
	work, endWork := context.WithCancel(ctx)
	defer endWork()
	hearing, endHearing := context.WithCancelCause(ctx)
	defer endHearing(nil)
	var team crew
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		// A lane ends when the client drops it, and the notice says why.
		err := s.work(work, &team, p)
		if err != nil && work.Err() == nil && !errors.Is(err, io.EOF) && !errors.Is(err, weft.ErrPeerLost) {
			endHearing(err)
		}
	}()
	n, err := s.control.hear(hearing)
	if err != nil && hearing.Err() != nil {
		err = context.Cause(hearing)
	}
	endWork()
	<-finished
	team.dismiss(true)
	return n, err
}

func (s *server) work(ctx context.Context, team *crew, p plan) error {
	for thread := range p.Threads {
		node, err := team.open(weft.Config{})
		if err != nil {
			return err
		}
		ep, err := s.admit(ctx, node)
		if err != nil {
			return err
		}
		team.lanes = append(team.lanes, newLane(p, node, ep, thread, false))
	}
	return team.each(ctx, func(ctx context.Context, _ int, l *lane) error {
		if err := l.prepare(ctx); err != nil {
			return err
		}
		runtime.GC() // so that the buffers' allocation does not start one in the run
		if err := l.ep.Send(ctx, tagHello, weft.Buffer{}); err != nil {
			return err
		}
		return l.loop.serve(ctx)
	})
}

// admit returns the client's next endpoint, and turns other callers away.
func (s *server) admit(ctx context.Context, node *weft.Node) (*weft.Endpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	listener, err := node.Listen(s.address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ticket := rand.Text()
	if err := s.control.tell(ctx, notice{Ticket: ticket}); err != nil {
		return nil, err
	}
	got := make([]byte, len(ticket))
	for {
		st, err := node.Recv(ctx, weft.Match{Tag: tagHello}, weft.Bytes(got))
		if st.Peer == nil {
			return nil, err
		}
		for err == nil && string(got) == ticket {
			ep, err := listener.Accept(ctx)
			if err != nil || ep == st.Peer {
				return ep, err
			}
			ep.Abort()
		}
	}
}

// printable makes the text of a client's result safe to show.
func printable(r Result) Result {
	for _, s := range []*string{&r.Test, &r.Transport, &r.Protocol, &r.SendMemory, &r.RecvMemory, r.Region, &r.Unmapped, r.GPUPath, &r.NotDirect, &r.Copied, r.HostBuffers} {
		if s != nil {
			*s = wire.Printable(*s)
		}
	}
	for i, rail := range r.Rails {
		r.Rails[i] = Rail{wire.Printable(rail.Name), wire.Printable(rail.Reason)}
	}
	for i, n := range r.PassedOver {
		r.PassedOver[i] = Note{wire.Printable(n.Transport), wire.Printable(n.Reason)}
	}
	return r
}
