package conformance

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold that an error tells the truth about its operation.

func requireInDoubt(r *rig.Rig, what string, err, cause error) {
	r.Helper()
	if !errors.Is(err, cause) || !errors.Is(err, weft.ErrMayHaveTakenEffect) {
		r.Fatalf("%s: got %v, want %v with ErrMayHaveTakenEffect", what, err, cause)
	}
}

func requireNoEffect(r *rig.Rig, what string, err, cause error) {
	r.Helper()
	if !errors.Is(err, cause) || errors.Is(err, weft.ErrMayHaveTakenEffect) {
		r.Fatalf("%s: got %v, want %v without ErrMayHaveTakenEffect", what, err, cause)
	}
}

// Guarantee 2.
func TestErrorSaysWhetherAMessageMayHaveArrived(t *testing.T) {
	served(t, func(x *rig.Access) {
		small, big, late := weft.Bytes(rig.Payload(0, 8)), weft.Bytes(rig.Payload(0, rig.Large)), context.DeadlineExceeded
		ended, cancel := context.WithCancel(x.Ctx)
		cancel()
		requireNoEffect(x.Rig, "a send that never began", x.A.SendSync(ended, 1, small), context.Canceled)
		requireNoEffect(x.Rig, "a large send", x.A.Send(x.Soon(), 1, big), late)
		requireNoEffect(x.Rig, "a large synchronous send", x.A.SendSync(x.Soon(), 1, big), late)
		requireInDoubt(x.Rig, "a small synchronous send", x.A.SendSync(x.Soon(), 1, small), late)
		req := x.StartSend(x.A, 1, 0, rig.Large)
		_, err := req.Wait(x.Soon())
		requireInDoubt(x.Rig, "a wait for a send that goes on", err, late)
		req.Cancel()

		call := func(ctx context.Context, id int, payload weft.Buffer) error {
			_, err := x.A.Call(ctx, id, nil, payload, weft.Buffer{})
			return err
		}
		release := make(chan struct{})
		defer close(release)
		x.OK(x.Owner.Handle(0, func(context.Context, weft.Message) { <-release }))
		x.OK(x.Owner.Handle(1, mirror))
		requireNoEffect(x.Rig, "a call that never began", call(ended, 0, small), context.Canceled)
		requireNoEffect(x.Rig, "a small call for no handler", call(x.Ctx, 2, small), weft.ErrNoHandler)
		requireNoEffect(x.Rig, "a large call for no handler", call(x.Ctx, 2, big), weft.ErrNoHandler)
		requireInDoubt(x.Rig, "a call with no reply", call(x.Soon(), 0, small), late)
		requireInDoubt(x.Rig, "a call with too long a reply", call(x.Ctx, 1, small), weft.ErrTruncated)
		requireInDoubt(x.Rig, "a large active message", x.A.SendActive(x.Soon(), 0, nil, big), late)

		x.B.Abort()
		_, err = x.A.Recv(x.Ctx, 9, weft.Buffer{})
		requireNoEffect(x.Rig, "a receive", err, weft.ErrPeerLost)
		requireNoEffect(x.Rig, "a send to a lost peer", x.A.Send(x.Ctx, 1, small), weft.ErrPeerLost)
		requireNoEffect(x.Rig, "a call to a lost peer", call(x.Ctx, 0, small), weft.ErrPeerLost)
	})
}

var lenderRole = rig.Role("lender", func(args []string) error {
	return rig.DialAndPlay(args[0], func(ctx context.Context, node *weft.Node, ep *weft.Endpoint) error {
		region, err := node.Register(weft.Bytes(make([]byte, 2*rig.Huge)), rig.AllRights)
		if err != nil {
			return err
		}
		return errors.Join(ep.Send(ctx, 1, weft.Bytes(region.Key())), rig.Echo(ctx, ep))
	})
})

// Guarantee 2.
func TestErrorSaysWhetherAnAccessMayHaveTakenEffect(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.SpawnOn(r.Open(weft.Config{}), testproc.Spec{Role: lenderRole})
		key := make([]byte, 64)
		st, err := ep.Recv(r.Ctx, 1, weft.Bytes(key))
		r.OK(err)
		remote, err := ep.Attach(r.Ctx, key[:st.Len])
		r.OK(err)
		child.Stop()
		late, swap := context.DeadlineExceeded, weft.Atomic{Op: weft.AtomicSwap, Value: 1}
		_, err = remote.FetchAtomic(r.Soon(), 0, swap)
		requireInDoubt(r, "a fetch with no answer", err, late)
		requireNoEffect(r, "a put out of bounds", remote.Put(r.Ctx, 2*rig.Huge, weft.Bytes(key)), weft.ErrAccess)
		if native, _ := remote.Native(); native != 0 {
			return // The devices need no help from a stopped owner.
		}
		requireNoEffect(r, "a get", remote.Get(r.Soon(), 0, weft.Bytes(key)), late)
		var put weft.Request
		r.OK(remote.StartPut(&put, 0, weft.Bytes(make([]byte, 2*rig.Huge))))
		_, err = remote.FetchAtomic(r.Soon(), 0, swap)
		requireNoEffect(r, "a fetch that waits its turn", err, late)
		put.Cancel()
		_, err = put.Wait(r.Ctx)
		requireInDoubt(r, "a put that has left in part", err, context.Canceled)
	})
}

func TestClosingPeerIsNotTakenForOneWithNoHandler(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		for range 5 {
			server := r.Open(weft.Config{})
			r.OK(server.Handle(0, mirror))
			for range 20 {
				r.Listen(server) // Closing these takes the node a while.
			}
			a, _ := r.Join(r.Open(weft.Config{}), server)
			var callers sync.WaitGroup
			for range 4 {
				callers.Go(func() {
					var err error
					for err == nil {
						_, err = a.Call(r.Ctx, 0, nil, weft.Buffer{}, weft.Buffer{})
					}
					if !errors.Is(err, io.EOF) {
						r.Errorf("a call to a node that closes gave %v", err)
					}
				})
			}
			r.Eventually("a call", func() bool { return a.Stats().Received > 0 })
			_ = server.Close() // It may cut a reply off.
			callers.Wait()
		}
	})
}

// Guarantee 4. Each case has its copy made by the goroutine that calls, since only that one can recover.
func TestRecoveredFaultInABufferLeavesTheNodeWorking(t *testing.T) {
	page, err := syscall.Mmap(-1, 0, 8000, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(page) }()
	bad := weft.Bytes(page)
	arrived := func(x *rig.Access) {
		x.Send(x.A, 1, 0, 100)
		_, err := x.A.Conn().Write(rig.Payload(0, 100))
		x.OK(errors.Join(err, x.A.Flush(x.Ctx)))
	}
	var client *weft.Node
	cases := map[string]func(x *rig.Access) error{
		"Send":       func(x *rig.Access) error { return x.B.Send(x.Ctx, 1, bad) },
		"SendSync":   func(x *rig.Access) error { return x.B.SendSync(x.Ctx, 1, bad) },
		"StartSend":  func(x *rig.Access) error { return x.B.StartSend(new(weft.Request), 1, bad) },
		"SendActive": func(x *rig.Access) error { return x.B.SendActive(x.Ctx, 0, []byte{1}, bad) },
		"Call": func(x *rig.Access) error {
			_, err := x.B.Call(x.Ctx, 0, nil, bad, weft.Buffer{})
			return err
		},
		"Write": func(x *rig.Access) error {
			_, err := x.B.Conn().Write(page)
			return err
		},
		"Put": func(x *rig.Access) error {
			region := x.Region(client, false, len(page), rig.AllRights)
			return x.Attach(x.B, region.Key()).Put(x.Ctx, 0, bad)
		},
		"Recv": func(x *rig.Access) error {
			arrived(x)
			_, err := x.Owner.Recv(x.Ctx, rig.AnyTag, bad)
			return err
		},
		"StartRecv": func(x *rig.Access) error {
			arrived(x)
			return x.B.StartRecv(new(weft.Request), rig.AnyTag, bad)
		},
		"Read": func(x *rig.Access) error {
			arrived(x)
			_, err := x.B.Conn().Read(page)
			return err
		},
	}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		x := &rig.Access{Rig: r, Owner: r.Open(weft.Config{})}
		client = x.Open(weft.Config{})
		bystander, served := x.Join(client, x.Owner)
		var fault interface{ Addr() uintptr }
		send := func() error { return served.Send(x.Ctx, 1, weft.Bytes(page[:8])) }
		if err := rig.OutcomeOrFault(send); !errors.As(err, &fault) {
			x.Fatalf("a short send gave %v, and no fault", err)
		}
		for name, touch := range cases {
			x.A, x.B = x.Join(client, x.Owner)
			doomed := x.StartRecv(x.B, weft.Match{Tag: 7}, 8)
			if err := rig.OutcomeOrFault(func() error { return touch(x) }); !errors.As(err, &fault) {
				x.Fatalf("%s gave %v, and no fault", name, err)
			}
			x.Fails(&doomed.Request, net.ErrClosed, "panic")
			_, err := x.A.Recv(x.Ctx, 7, weft.Buffer{})
			x.Is(err, weft.ErrPeerLost)
			x.B.Abort() // It drops the message that may be left.
			x.Send(bystander, 1, 1, rig.Large/100)
			x.Recv(served, 1, 1, rig.Large/100)
		}
	})
}

// Guarantee 2.
func TestPutWhoseSignalIsRefusedMayHaveTakenEffect(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		data, remote := x.Share(4096, rig.AllRights)
		flags, word := x.Share(4096, rig.AllRights)
		x.OK(flags.Close())
		err := remote.PutSignal(x.Ctx, 0, weft.Bytes(rig.Payload(1, 8)), weft.Signal{In: word, Value: 1})
		flushErr := x.A.Flush(x.Ctx)
		x.Is(errors.Join(err, flushErr), weft.ErrKeyRefused)
		if err != nil && string(data.Bytes()[:8]) == string(rig.Payload(1, 8)) {
			requireInDoubt(x.Rig, "a put whose bytes have landed", err, weft.ErrKeyRefused)
		}
	})
}
