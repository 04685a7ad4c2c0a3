package session

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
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
	good := perf.Case{Test: "tag_bw", Size: 100, Threads: 1, Iterations: 10, Verify: true, Transport: "tcp"}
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
