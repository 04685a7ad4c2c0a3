package docs

// This file has the tests that guide/testing.md shows.

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/wefttest"
)

func repeat(ctx context.Context, in *weft.Incoming) error {
	return in.Reply(ctx, weft.Bytes(in.Header))
}

func TestRepeat(t *testing.T) {
	reply, err := wefttest.Call(t.Context(), repeat, []byte("hello"), nil)
	if err != nil || string(reply.Payload) != "hello" {
		t.Fatalf("got %q and %v", reply.Payload, err)
	}
}

func TestSlowAndDeadServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := wefttest.NewNetwork(t)
		server, client := network.Open(weft.Config{}), network.Open(weft.Config{})
		if err := server.Serve(1, 0, repeat); err != nil {
			t.Fatal(err)
		}
		ep, _ := network.Connect(client, server)
		call := func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_, err := ep.Call(ctx, 1, nil, weft.Buffer{}, weft.Buffer{})
			return err
		}

		network.SetDelay(40 * time.Second) // The reply takes 80 s, but no real time passes.
		if err := call(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a slow server gave %v", err)
		}
		network.Kill(server)
		if err := call(); !errors.Is(err, weft.ErrPeerLost) {
			t.Errorf("a dead server gave %v", err)
		}
	})
}
