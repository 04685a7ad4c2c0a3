package perf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestExaminationGoesOnAfterACaseThatFails(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	t.Setenv("WEFT_TRANSPORTS", "tcp")
	listening, served := make(chan net.Addr, 1), make(chan error, 1)
	go func() { served <- Serve(ctx, "127.0.0.1:0", OnListening(func(a net.Addr) { listening <- a })) }()
	e, err := Examine(ctx, (<-listening).String(), testproc.Patience)
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("WEFT_LIBCUDA", "no-such-library")
	good := Case{Test: "tag_bw", Size: 100, Threads: 1, Iterations: 10, Verify: true, Transport: "tcp"}
	gpu, unshared := good, good
	gpu.RecvMemory, gpu.Plain, unshared.Transport = "cuda", true, "shm"
	optional := gpu
	optional.Optional = true
	for range 10 {
		if _, err := e.Try(ctx, gpu); !strings.Contains(fmt.Sprint(err), "the other side failed") {
			t.Fatalf("with no GPU at the server: %v", err)
		}
		if _, err := e.Try(ctx, optional); !errors.Is(err, ErrRefused) {
			t.Fatalf("an optional case: %v", err)
		}
		if _, err := e.Try(ctx, unshared); !errors.Is(err, errors.ErrUnsupported) {
			t.Fatalf("a path that the server lacks: %v", err)
		}
		if r, err := e.Try(ctx, good); err != nil || !r.Verified || r.Iterations != 10 {
			t.Fatalf("%+v, %v", r, err)
		}
	}
	e.Close()
	if !strings.Contains(fmt.Sprint(<-served), "libcuda") {
		t.Error("the server did not end with the first failure")
	}
}

// The peer answers a ping with the right bytes, but may hold their end back until after the flag.
func TestPongSeesAFlagThatPassesItsData(t *testing.T) {
	for _, test := range []string{"put_signal_lat", "ucp_put_lat"} {
		for _, early := range []bool{false, true} {
			ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
			defer cancel()
			p, err := Case{Test: test, Size: 4096, Threads: 1, Verify: true}.Plan()
			group := Group{Plan: p, Config: weft.Config{CloseTimeout: time.Second}}
			if err = errors.Join(err, group.PairUp(ctx, "127.0.0.1")); err != nil {
				t.Fatal(err)
			}
			defer group.Close(true)
			near, far := group.workers[0].loop.(soloLoop).loop.(*putPong), group.workers[0].partner.loop.(*putPong)
			body := make([]byte, far.body)
			far.out.fill(body)
			if early {
				body = body[:len(body)-8]
			}
			flag := binary.LittleEndian.AppendUint64(nil, perMessage)
			putBody := far.remote.Put(ctx, far.bodyAt, weft.Bytes(body))
			err = errors.Join(putBody, far.ep.Fence(ctx), far.remote.Put(ctx, far.flagAt, weft.Bytes(flag)))
			err = errors.Join(err, near.await(ctx))
			if early != (err != nil) || early && (!IsMismatch(err) || !strings.Contains(err.Error(), "the end of")) {
				t.Errorf("%s, early %v: %v", test, early, err)
			}
		}
	}
}
