package session

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/testing/relaytest"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/wefttest"
)

// log keeps what either side's observer is told.
type log struct {
	onListening
	results []results.Result
	rises   []counters.Rise
}

func (*log) Progress(int, perf.Case, float64) {}
func (*log) Reading(perf.Reading)             {}
func (*log) Skipped(perf.Case, error)         {}
func (l *log) Result(r results.Result)        { l.results = append(l.results, r) }
func (l *log) Counters(rises []counters.Rise) { l.rises = rises }

// serve starts a server. The function that it returns waits for the server's end.
func serve(ctx context.Context, l *log, limits Limits) (address string, wait func() error) {
	listening, served := make(chan net.Addr, 1), make(chan error, 1)
	l.onListening = func(a net.Addr) { listening <- a }
	go func() { served <- ServeWithin(ctx, "127.0.0.1:0", limits, l) }()
	return (<-listening).String(), func() error { return <-served }
}

var (
	brief = perf.Case{Test: "tag_lat", Size: 8, Threads: 1, Iterations: 3}
	roomy = Limits{MaxMemory: 1 << 30}
)

func TestHeartbeatsTellAQuietPeerFromAStoppedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := wefttest.Pair(t)
		near, far := newControl(a), newControl(b)
		near.startHeartbeat(serverRole, 5*time.Second)
		defer near.stopHeartbeat()
		far.startHeartbeat(clientRole, 0)
		time.AfterFunc(time.Hour+time.Second, far.stopHeartbeat)
		began := time.Now()
		_, err := near.recv(t.Context())
		if took := time.Since(began); took != time.Hour+5*time.Second || !errors.As(err, new(silenceError)) {
			t.Errorf("after %v: %v", took, err)
		}
	})
}

// A relay that holds a connection is like a stopped process to both sides, since their kernels go on.
func TestBothSidesGiveUpAtAnyStep(t *testing.T) {
	t.Setenv("WEFT_TRANSPORTS", "tcp")
	impatient := Limits{MaxMemory: roomy.MaxMemory, Silence: 5 * time.Second}
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	var steps sync.WaitGroup
	for _, step := range []struct {
		field   string // The control connection is held from the message that has this field for the nth time.
		nth     int32
		results int // The client has this many by then.
	}{
		{"ticket", 1, 0}, {"ask_clock", 1, 0}, {"clock", 2, 1}, {"result", 1, 1}, {"case", 2, 1}, {"ports", 1, 2},
	} {
		address, serverEnded := serve(ctx, new(log), impatient)
		relay := relaytest.Start(t, address, 0)
		var seen atomic.Int32
		relay.Meddle.Store(new(func(connection int, _ bool, piece []byte) bool {
			if connection == 0 && seen.Add(int32(bytes.Count(piece, []byte(`"`+step.field+`":`)))) >= step.nth {
				<-ctx.Done()
			}
			return true
		}))
		steps.Go(func() {
			var client log
			err := Run(ctx, relay.Address, []perf.Case{brief, brief}, impatient, &client)
			const want = "which has sent nothing for 5s: its process is stopped"
			for peer, err := range map[string]error{"server": err, "client": serverEnded()} {
				if text := fmt.Sprint(err); !strings.Contains(text, "gave up on the "+peer) || !strings.Contains(text, want) {
					t.Errorf("at %+v, the %s's peer ended with %v", step, peer, err)
				}
			}
			if len(client.results) != step.results {
				t.Errorf("at %+v, the client has %d results", step, len(client.results))
			}
		})
	}
	steps.Wait()
}
