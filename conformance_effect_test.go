package weft_test

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime/debug"
	"sync"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold that an error tells the truth about its operation.

func (r *rig) inDoubt(what string, err, cause error) {
	r.Helper()
	if !errors.Is(err, cause) || !errors.Is(err, weft.ErrMayHaveTakenEffect) {
		r.Fatalf("%s: got %v, want %v with ErrMayHaveTakenEffect", what, err, cause)
	}
}

func (r *rig) noEffect(what string, err, cause error) {
	r.Helper()
	if !errors.Is(err, cause) || errors.Is(err, weft.ErrMayHaveTakenEffect) {
		r.Fatalf("%s: got %v, want %v without ErrMayHaveTakenEffect", what, err, cause)
	}
}

// Guarantee 2.
func TestErrorSaysWhetherAMessageMayHaveArrived(t *testing.T) {
	served(t, func(x *access) {
		small, big, late := weft.Bytes(payload(0, 8)), weft.Bytes(payload(0, large)), context.DeadlineExceeded
		ended, cancel := context.WithCancel(x.ctx)
		cancel()
		x.noEffect("a send that never began", x.a.SendSync(ended, 1, small), context.Canceled)
		x.noEffect("a large send", x.a.Send(x.soon(), 1, big), late)
		x.noEffect("a large synchronous send", x.a.SendSync(x.soon(), 1, big), late)
		x.inDoubt("a small synchronous send", x.a.SendSync(x.soon(), 1, small), late)
		req := x.startSend(x.a, 1, 0, large)
		_, err := req.Wait(x.soon())
		x.inDoubt("a wait for a send that goes on", err, late)
		req.Cancel()

		call := func(ctx context.Context, id int, payload weft.Buffer) error {
			_, err := x.a.Call(ctx, id, nil, payload, weft.Buffer{})
			return err
		}
		release := make(chan struct{})
		defer close(release)
		x.ok(x.owner.Handle(0, func(context.Context, weft.Message) { <-release }))
		x.ok(x.owner.Handle(1, mirror))
		x.noEffect("a call that never began", call(ended, 0, small), context.Canceled)
		x.noEffect("a small call for no handler", call(x.ctx, 2, small), weft.ErrNoHandler)
		x.noEffect("a large call for no handler", call(x.ctx, 2, big), weft.ErrNoHandler)
		x.inDoubt("a call with no reply", call(x.soon(), 0, small), late)
		x.inDoubt("a call with too long a reply", call(x.ctx, 1, small), weft.ErrTruncated)
		x.inDoubt("a large active message", x.a.SendActive(x.soon(), 0, nil, big), late)

		x.b.Abort()
		_, err = x.a.Recv(x.ctx, 9, weft.Buffer{})
		x.noEffect("a receive", err, weft.ErrPeerLost)
		x.noEffect("a send to a lost peer", x.a.Send(x.ctx, 1, small), weft.ErrPeerLost)
		x.noEffect("a call to a lost peer", call(x.ctx, 0, small), weft.ErrPeerLost)
	})
}

var lenderRole = func() string {
	roles["lender"] = func(args []string) error {
		return dialAndPlay(args[0], func(ctx context.Context, node *weft.Node, ep *weft.Endpoint) error {
			region, err := node.Register(weft.Bytes(make([]byte, 2*huge)), allRights)
			if err != nil {
				return err
			}
			return errors.Join(ep.Send(ctx, 1, weft.Bytes(region.Key())), echo(ctx, ep))
		})
	}
	return "lender"
}()

// Guarantee 2.
func TestErrorSaysWhetherAnAccessMayHaveTakenEffect(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawnOn(r.open(weft.Config{}), testproc.Spec{Role: lenderRole})
		key := make([]byte, 64)
		st, err := ep.Recv(r.ctx, 1, weft.Bytes(key))
		r.ok(err)
		remote, err := ep.Attach(r.ctx, key[:st.Len])
		r.ok(err)
		child.Stop()
		late, swap := context.DeadlineExceeded, weft.Atomic{Op: weft.AtomicSwap, Value: 1}
		_, err = remote.FetchAtomic(r.soon(), 0, swap)
		r.inDoubt("a fetch with no answer", err, late)
		r.noEffect("a put out of bounds", remote.Put(r.ctx, 2*huge, weft.Bytes(key)), weft.ErrAccess)
		if native, _ := remote.Native(); native != 0 {
			return // The devices need no help from a stopped owner.
		}
		r.noEffect("a get", remote.Get(r.soon(), 0, weft.Bytes(key)), late)
		var put weft.Request
		r.ok(remote.StartPut(&put, 0, weft.Bytes(make([]byte, 2*huge))))
		_, err = remote.FetchAtomic(r.soon(), 0, swap)
		r.noEffect("a fetch that waits its turn", err, late)
		put.Cancel()
		_, err = put.Wait(r.ctx)
		r.inDoubt("a put that has left in part", err, context.Canceled)
	})
}

func TestClosingPeerIsNotTakenForOneWithNoHandler(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		for range 5 {
			server := r.open(weft.Config{})
			r.ok(server.Handle(0, mirror))
			for range 20 {
				r.listen(server) // Closing these takes the node a while.
			}
			a, _ := r.join(r.open(weft.Config{}), server)
			var callers sync.WaitGroup
			for range 4 {
				callers.Go(func() {
					var err error
					for err == nil {
						_, err = a.Call(r.ctx, 0, nil, weft.Buffer{}, weft.Buffer{})
					}
					if !errors.Is(err, io.EOF) {
						r.Errorf("a call to a node that closes gave %v", err)
					}
				})
			}
			r.eventually("a call", func() bool { return a.Stats().Received > 0 })
			_ = server.Close() // It may cut a reply off.
			callers.Wait()
		}
	})
}

// outcomeOrFault returns the error of f, or else the fault in memory that f panics with.
func outcomeOrFault(f func() error) (err error) {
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

// Guarantee 4. Each case has its copy made by the goroutine that calls, since only that one can recover.
func TestRecoveredFaultInABufferLeavesTheNodeWorking(t *testing.T) {
	page, err := syscall.Mmap(-1, 0, 8000, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(page) }()
	bad := weft.Bytes(page)
	arrived := func(x *access) {
		x.send(x.a, 1, 0, 100)
		_, err := x.a.Conn().Write(payload(0, 100))
		x.ok(errors.Join(err, x.a.Flush(x.ctx)))
	}
	var client *weft.Node
	cases := map[string]func(x *access) error{
		"Send":       func(x *access) error { return x.b.Send(x.ctx, 1, bad) },
		"SendSync":   func(x *access) error { return x.b.SendSync(x.ctx, 1, bad) },
		"StartSend":  func(x *access) error { return x.b.StartSend(new(weft.Request), 1, bad) },
		"SendActive": func(x *access) error { return x.b.SendActive(x.ctx, 0, []byte{1}, bad) },
		"Call": func(x *access) error {
			_, err := x.b.Call(x.ctx, 0, nil, bad, weft.Buffer{})
			return err
		},
		"Write": func(x *access) error {
			_, err := x.b.Conn().Write(page)
			return err
		},
		"Put": func(x *access) error {
			region := x.region(client, false, len(page), allRights)
			return x.attach(x.b, region.Key()).Put(x.ctx, 0, bad)
		},
		"Recv": func(x *access) error {
			arrived(x)
			_, err := x.owner.Recv(x.ctx, anyTag, bad)
			return err
		},
		"StartRecv": func(x *access) error {
			arrived(x)
			return x.b.StartRecv(new(weft.Request), anyTag, bad)
		},
		"Read": func(x *access) error {
			arrived(x)
			_, err := x.b.Conn().Read(page)
			return err
		},
	}
	onPaths(t, realPaths(), func(r *rig) {
		x := &access{rig: r, owner: r.open(weft.Config{})}
		client = x.open(weft.Config{})
		bystander, served := x.join(client, x.owner)
		var fault interface{ Addr() uintptr }
		if err := outcomeOrFault(func() error { return served.Send(x.ctx, 1, weft.Bytes(page[:8])) }); !errors.As(err, &fault) {
			x.Fatalf("a short send gave %v, and no fault", err)
		}
		for name, touch := range cases {
			x.a, x.b = x.join(client, x.owner)
			doomed := x.startRecv(x.b, weft.Match{Tag: 7}, 8)
			if err := outcomeOrFault(func() error { return touch(x) }); !errors.As(err, &fault) {
				x.Fatalf("%s gave %v, and no fault", name, err)
			}
			x.fails(&doomed.Request, net.ErrClosed, "panic")
			_, err := x.a.Recv(x.ctx, 7, weft.Buffer{})
			x.is(err, weft.ErrPeerLost)
			x.b.Abort() // It drops the message that may be left.
			x.send(bystander, 1, 1, large/100)
			x.recv(served, 1, 1, large/100)
		}
	})
}

// Guarantee 2.
func TestPutWhoseSignalIsRefusedMayHaveTakenEffect(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		data, remote := x.share(4096, allRights)
		flags, word := x.share(4096, allRights)
		x.ok(flags.Close())
		err := remote.PutSignal(x.ctx, 0, weft.Bytes(payload(1, 8)), weft.Signal{In: word, Value: 1})
		flushErr := x.a.Flush(x.ctx)
		x.is(errors.Join(err, flushErr), weft.ErrKeyRefused)
		if err != nil && string(data.Bytes()[:8]) == string(payload(1, 8)) {
			x.inDoubt("a put whose bytes have landed", err, weft.ErrKeyRefused)
		}
	})
}
