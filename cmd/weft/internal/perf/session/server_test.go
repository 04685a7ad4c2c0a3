package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// recorder keeps the text that a server would show.
type recorder struct {
	ServerObserver
	shown    strings.Builder
	turnAway func(error)
}

func (r *recorder) Started(c perf.Case) { r.shown.WriteString(c.Label()) }
func (r *recorder) Result(res results.Result) {
	r.shown.WriteString(res.Label + res.Protocol + "; " + strings.Join(res.Options, ", "))
}

func (r *recorder) Note(line string) { r.turnAway(errors.New(line)) }

// converse sends the messages to a server. It returns what the server showed, and how it ended or why
// it turned the client away.
func converse(t *testing.T, messages ...message) (string, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	serving, turnAway := context.WithCancelCause(ctx)
	listening, served := make(chan net.Addr, 1), make(chan error, 1)
	r := &recorder{ServerObserver: OnListening(func(a net.Addr) { listening <- a }), turnAway: turnAway}
	go func() { served <- Serve(serving, "127.0.0.1:0", r) }()
	ep, err := open(t).Dial(ctx, (<-listening).String())
	if err != nil {
		t.Fatal(err)
	}
	c := newControl(ep)
	for _, msg := range messages {
		if err := c.send(ctx, msg); err != nil {
			t.Fatal(err)
		}
		if msg.Case != nil {
			_, _ = c.recv(ctx) // This is a ticket, or the failure.
		}
	}
	c.finish(nil)
	err = <-served
	err = cmp.Or(context.Cause(serving), err)
	return r.shown.String(), err
}

func open(t *testing.T) *weft.Node {
	t.Helper()
	node, err := weft.Open(weft.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func TestServerChecksWhatItIsAsked(t *testing.T) {
	const badCount = "from 1 to 65536 pieces"
	for _, c := range []struct {
		options perf.Options
		want    string
	}{
		{perf.Options{Header: -1}, "the header"},
		{perf.Options{Header: perf.MaxHeader + 1}, "the header"},
		{perf.Options{RecvVector: true, Pieces: []perf.Pieces{{Size: 4, Count: 3}}}, "add up to 12"},
		{perf.Options{RecvVector: true, Pieces: []perf.Pieces{{Size: 16, Count: 1}, {Size: -8, Count: 1}}}, "a size is -8"},
		{perf.Options{RecvVector: true, Pieces: []perf.Pieces{{Size: 8, Count: 2}, {Size: 8, Count: -1}}}, badCount},
		{perf.Options{RecvVector: true, Pieces: []perf.Pieces{{Size: 8, Count: 1}, {Count: math.MaxInt}}}, badCount},
		{perf.Options{RecvVector: true, Pieces: []perf.Pieces{{Size: 8, Count: 1}, {Size: 1 << 62, Count: 4}}}, "a size is"},
		{perf.Options{RecvVector: true, Pieces: make([]perf.Pieces, perf.MaxRuns+1)}, "the list has"},
		{perf.Options{RecvVector: true, Spacing: -1}, "the stride"},
		{perf.Options{RecvVector: true, Spacing: 7}, "longer than the stride"},
		{perf.Options{RecvVector: true, Spacing: 1 << 40, Pieces: []perf.Pieces{{Size: 1, Count: 8}}}, "the buffers need"},
	} {
		_, err := converse(t, message{Case: &perf.Case{Test: "ucp_am_bw", Size: 8, Threads: 1, Options: c.options}})
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%v, want %q", err, c.want)
		}
	}
	good := message{Case: &perf.Case{Test: "tag_bw", Threads: 1}}
	labelled := message{Case: &perf.Case{Test: "tag_bw", Threads: 1, Labels: make([]string, perf.MaxLabels+1)}}
	ranked := message{Case: &perf.Case{Test: "tag_bw", Threads: 1, Percentile: new(101.0)}}
	wants := []string{"33 labels", "the percentile", "out of turn", "out of turn"}
	for i, messages := range [][]message{{labelled}, {ranked}, {{Result: new(results.Result)}}, {good, good}} {
		if _, err := converse(t, messages...); !strings.Contains(fmt.Sprint(err), wants[i]) {
			t.Errorf("conversation %d ended with %v", i, err)
		}
	}
}

func TestServerChecksAResult(t *testing.T) {
	for i, spoil := range []func(*results.Result){
		func(r *results.Result) { r.Size++ },
		func(r *results.Result) { r.Threads = 0 },
		func(r *results.Result) { r.Rate = new(-1.0) },
		func(r *results.Result) { r.Distribution = []results.Quantile{{Percent: 101}} },
		func(r *results.Result) { r.Slices = make([]float64, results.MaxSlices+1) },
	} {
		r := &results.Result{Test: "tag_bw", Threads: 1, Blocks: 1, Window: 32, Label: "shown"}
		spoil(r)
		shown, err := converse(t, message{Case: &perf.Case{Test: "tag_bw", Threads: 1}}, message{Result: r})
		if shown != "" || !strings.Contains(fmt.Sprint(err), "the client sent") {
			t.Errorf("result %d: it showed %q, and ended with %v", i, shown, err)
		}
	}
}

func TestServerShowsNoControlCharacters(t *testing.T) {
	r := &results.Result{Test: "tag_bw", Threads: 1, Blocks: 1, Window: 32, Label: "b\n", Options: []string{"c\a"}}
	shown, err := converse(t,
		message{Case: &perf.Case{Test: "tag_bw", Threads: 1, Labels: []string{"a\x1b[2J"}}},
		message{Result: r})
	if shown != "a?[2Jb?; c?" || err != nil {
		t.Errorf("it showed %q, and ended with %v", shown, err)
	}
}

func TestServerKeepsFewCallersThatShowNoTicket(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	listening, served := make(chan net.Addr, 1), make(chan error, 1)
	go func() { served <- Serve(ctx, "127.0.0.1:0", OnListening(func(a net.Addr) { listening <- a })) }()
	address, node := (<-listening).String(), open(t)
	dial := func() *weft.Endpoint {
		ep, err := node.Dial(ctx, address)
		if err != nil {
			t.Fatal(err)
		}
		return ep
	}
	c := newControl(dial())
	defer func() { c.ep.Abort(); <-served }()
	asked := perf.Case{Test: "tag_lat", Size: 8}
	asked.Threads, asked.Window, asked.Iterations = 1, 1, 10
	if err := c.send(ctx, message{Case: &asked}); err != nil {
		t.Fatal(err)
	}
	if got, err := c.recv(ctx); err != nil || got.Ticket == "" {
		t.Fatal(got, err)
	}
	ends := make([]*weft.Request, 5*maxUnticketed)
	for i := range ends {
		ends[i] = new(weft.Request)
		if err := dial().StartRecv(ends[i], weft.Match{}, weft.Buffer{}); err != nil {
			t.Fatal(err)
		}
	}
	brief, stop := context.WithTimeout(ctx, setupTimeout/2) // After setupTimeout, all are dropped.
	defer stop()
	for range len(ends) - maxUnticketed { // Which ones are dropped depends on the order of the handshakes.
		i, err := weft.WaitAny(brief, ends...)
		if err == nil {
			_, err = ends[i].Wait(brief)
		}
		if !errors.Is(err, weft.ErrPeerLost) {
			t.Fatal(err)
		}
		ends[i] = nil
	}
}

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
