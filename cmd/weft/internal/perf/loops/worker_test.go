package loops

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestPiecesLieAStrideApart(t *testing.T) {
	for spacing, starts := range map[int][]int{0: {0, 3, 8}, 64: {0, 64, 128}} {
		options := perf.Options{Pieces: []perf.Pieces{{Size: 3, Count: 1}, {Size: 5, Count: 2}}, Spacing: spacing}
		b := newVector(perf.Plan{Case: perf.Case{Size: 13, Options: options}})
		for i, piece := range b.pieces {
			if start := cap(b.pieces[0]) - cap(piece); start != starts[i] || len(piece) != min(3+2*i, 5) {
				t.Errorf("with a stride of %d, piece %d has %d bytes at %d", spacing, i, len(piece), start)
			}
		}
		if b.Len() != 13 || b.slice(2, 9).Len() != 7 {
			t.Errorf("the buffer has %d bytes, and a range of 7 has %d", b.Len(), b.slice(2, 9).Len())
		}
	}
}

// A server that has stopped leaves its posted receives behind, and those take what comes next.
func TestWhichReceivesAServerPostsAhead(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	for _, c := range []struct {
		options perf.Options
		tag     weft.Tag
		taken   bool
	}{
		{perf.Options{}, tagData, true},
		{perf.Options{}, 1 << 63, false},
		{perf.Options{Wildcard: true}, 1 << 63, true},
		{perf.Options{Poll: true}, tagData, true},
		{perf.Options{ProbeFirst: true}, tagData, false},
		{perf.Options{ProbeFirst: true, Poll: true}, tagData, false},
	} {
		w, client := serverWorker(ctx, t, perf.Case{Test: "tag_bw", Threads: 1, Options: c.options})
		stopped, stop := context.WithCancel(ctx)
		stop()
		if !errors.Is(w.loop.serve(stopped), context.Canceled) {
			t.Fatal("the server did not stop")
		}
		if err := errors.Join(client.Send(ctx, c.tag, weft.Buffer{}), client.Flush(ctx)); err != nil {
			t.Fatal(err)
		}
		if _, waits, err := w.ep.TryProbe(weft.Match{Tag: c.tag}); waits == c.taken || err != nil {
			t.Errorf("%+v: unmatched %v, %v", c, waits, err)
		}
	}
}

// serverWorker returns the server's worker for a case, ready to serve, and the endpoint of its client.
func serverWorker(ctx context.Context, t *testing.T, c perf.Case) (*worker, *weft.Endpoint) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	open := func() *weft.Node {
		node, err := weft.Open(weft.Config{})
		must(err)
		t.Cleanup(func() { _ = node.Close() })
		return node
	}
	node := open()
	listener, err := node.Listen("127.0.0.1:0")
	must(err)
	client, err := open().Dial(ctx, listener.Addr().String())
	must(err)
	ep, err := listener.Accept(ctx)
	must(err)
	p, err := c.Plan()
	must(err)
	w := newWorker(p, node, ep, 0, false)
	must(w.prepare(ctx))
	return w, client
}

func TestHandlerCopiesASmallPayloadOnlyWhenAsked(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	for _, copies := range []bool{false, true} {
		c := perf.Case{Test: "ucp_am_bw", Size: 4, Threads: 1, Options: perf.Options{CopyPayload: copies}}
		w, client := serverWorker(ctx, t, c)
		err := client.SendActive(ctx, handlerID, nil, weft.Bytes([]byte("weft")))
		if err == nil {
			_, err = client.Call(ctx, handlerID, nil, weft.Buffer{}, weft.Bytes(make([]byte, 8)))
		}
		w.ep.Abort() // This orders the handler's writes before this goroutine's reads.
		if got := string(w.bufs[0].host); (got == "weft") != copies || err != nil {
			t.Errorf("with copying %v, the buffer holds %q; %v", copies, got, err)
		}
	}
}

// The peer answers a ping with the right bytes, but may hold their end back until after the flag.
func TestPongSeesAFlagThatPassesItsData(t *testing.T) {
	for _, test := range []string{"put_signal_lat", "ucp_put_lat"} {
		for _, early := range []bool{false, true} {
			ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
			defer cancel()
			p, err := perf.Case{Test: test, Size: 4096, Threads: 1, Verify: true}.Plan()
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
