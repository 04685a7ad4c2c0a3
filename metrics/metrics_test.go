package metrics_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/metrics"
)

func TestScrapeShowsWhatTwoNodesDid(t *testing.T) {
	ctx, registry := t.Context(), prometheus.NewPedanticRegistry()
	ok := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	open := func(name string, secret weft.Secret) *weft.Node {
		node, err := weft.Open(weft.Config{
			Transports: []string{"tcp"}, Secret: secret, MaxUnmatchedBytes: 200, CloseTimeout: time.Millisecond,
		})
		ok(err)
		t.Cleanup(func() { _ = node.Close() })
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"node": name}, registry)
		labelled.MustRegister(metrics.NewCollector(node))
		return node
	}
	server := open("server", "the right secret, 5e1d")
	l, err := server.Listen("127.0.0.1:0")
	ok(err)
	if _, err := open("stranger", "the wrong secret, 5e1d").Dial(ctx, l.Addr().String()); err == nil {
		t.Fatal("the stranger got in")
	}
	out, err := open("client", "the right secret, 5e1d").Dial(ctx, l.Addr().String())
	ok(err)
	in, err := l.Accept(ctx)
	ok(err)
	ok(errors.Join(
		out.Send(ctx, 1, weft.Bytes(make([]byte, 100))), out.Send(ctx, 2, weft.Bytes(make([]byte, 30))),
		out.StartSend(new(weft.Request), 3, weft.Bytes(make([]byte, 1000))),
		server.StartRecv(new(weft.Request), weft.Match{Tag: 9}, weft.Buffer{})))
	if _, err := in.Recv(ctx, 1, weft.Buffer{}); !errors.Is(err, weft.ErrTruncated) {
		t.Fatal(err)
	}
	service := open("service", "the right secret, 5e1d")
	ok(service.Serve(5, 1, func(ctx context.Context, in *weft.Incoming) error {
		if len(in.Header) > 0 {
			<-ctx.Done()
		}
		return nil
	}))
	l, err = service.Listen("127.0.0.1:0")
	ok(err)
	caller, err := open("caller", "the right secret, 5e1d").Dial(ctx, l.Addr().String())
	ok(err)
	if _, err := caller.CallAlloc(ctx, 5, nil, weft.Buffer{}); err == nil {
		t.Fatal("a call succeeded without a reply")
	}
	for range 3 {
		ok(caller.StartCallAlloc(ctx, new(weft.Request), 5, []byte{1}, weft.Buffer{}))
	}

	want := []string{
		`weft_handler_queue_depth{id="5",node="service"} 2`,
		`weft_handlers_running{id="5",node="service"} 1`,
		`weft_handler_errors_total{cause="failed",id="5",node="service"} 1`,
		`weft_handler_duration_seconds_bucket{id="5",node="service",le="67.108864"} 1`,
		`weft_handler_duration_seconds_count{id="5",node="service"} 1`,
		`weft_endpoints{node="server",path="tcp"} 1`,
		`weft_endpoints_opened_total{node="stranger",path="tcp"} 0`,
		`weft_bytes_total{direction="sent",node="client",path="tcp"} 130`,
		`weft_bytes_total{direction="received",node="server",path="tcp"} 130`,
		`weft_messages_total{direction="sent",node="client",path="tcp"} 3`,
		`weft_messages_total{direction="received",node="server",path="tcp"} 3`,
		`weft_queue_depth{node="server",path="tcp",queue="unmatched"} 2`,
		`weft_queue_depth{node="server",path="any",queue="receives"} 1`,
		`weft_queue_depth{node="client",path="tcp",queue="sends"} 1`,
		`weft_queue_bytes{node="server",path="tcp",queue="unmatched"} 30`,
		`weft_fallbacks_total{kind="throttled",node="client",path="tcp"} 1`,
		`weft_failures_total{cause="truncated",node="server",path="tcp"} 1`,
		`weft_refused_connections_total{node="server",reason="credentials"} 1`,
		`weft_refused_connections_total{node="server",reason="no_path"} 0`,
	}
	var page string
	for began := time.Now(); len(want) > 0; {
		reply := httptest.NewRecorder()
		request := httptest.NewRequestWithContext(ctx, http.MethodGet, "/metrics", http.NoBody)
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(reply, request)
		page = reply.Body.String()
		if strings.Contains(page, "\n"+want[0]+"\n") {
			want = want[1:]
		} else {
			time.Sleep(5 * time.Millisecond)
			if time.Since(began) > testproc.Patience/6 {
				t.Fatalf("%s is not in\n%s", want[0], page)
			}
		}
	}
	if problems, err := promlint.New(strings.NewReader(page)).Lint(); err != nil || len(problems) > 0 {
		t.Fatal(problems, err)
	}
}
