package weft_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

type logEntry struct {
	Level, Msg, What, Peer, Why string
	Age                         time.Duration
	Count                       int
}

// logLines takes what a JSON handler writes.
type logLines chan logEntry

func (l logLines) Write(p []byte) (int, error) {
	var e logEntry
	err := json.Unmarshal(p, &e)
	l <- e
	return len(p), err
}

func openWatched(r *rig.Rig, limit time.Duration) (*weft.Node, func() logEntry, logLines) {
	lines := make(logLines, 1000)
	return r.Open(weft.Config{Watchdog: limit, Logger: slog.New(slog.NewJSONHandler(lines, nil))}), func() (e logEntry) {
		select {
		case e = <-lines:
		case <-r.Ctx.Done():
			r.Fatal("nothing was logged")
		}
		return e
	}, lines
}

func TestWatchdogLogsWhatIsStuckEachTimeItsAgeDoubles(t *testing.T) {
	const limit = 200 * time.Millisecond
	r := rig.New(t, rig.RealPaths()[0])
	node, next, lines := openWatched(r, limit)
	a, b := r.Join(r.Open(weft.Config{}), node)
	r.Send(a, 8, 0, 8)
	r.OK(a.Flush(r.Ctx))
	rx := r.StartRecv(b, weft.Match{Tag: 7}, 8)
	for least := limit; least <= 4*limit; least *= 2 {
		e := next()
		wrongText := e.What != "receive for tag 7" || e.Peer != b.String() || !strings.Contains(e.Why, "carries tag 8")
		if e.Level != "WARN" || wrongText || e.Age < least {
			t.Fatalf("got %+v, want an age from %v", e, least)
		}
	}
	r.Send(a, 7, 1, 8)
	r.Got(rx, 1, 8)
	time.Sleep(limit) // a look may be under way
	for len(lines) > 0 {
		next()
	}
	time.Sleep(5 * limit)
	if len(lines) > 0 {
		t.Fatalf("with nothing pending: %+v", next())
	}
}

func TestWatchdogLogsAFewOfMany(t *testing.T) {
	r := rig.New(t, rig.RealPaths()[0])
	node, next, _ := openWatched(r, 500*time.Millisecond)
	for range 200 {
		r.StartRecv(node, rig.AnyTag, 8)
	}
	lines := 0
	for e := next(); e.Count == 0; e = next() {
		lines++
	}
	if lines < 16 || lines > 48 { // a few may be older than the rest, and due a look sooner
		t.Fatalf("%d lines came before the count of the rest", lines)
	}
}

func TestWatchdogSaysThatTheLockIsStuck(t *testing.T) {
	rig.Slow(t)
	r := rig.New(t, rig.RealPaths()[0])
	node, next, _ := openWatched(r, 100*time.Millisecond)
	defer r.Dial(node, r.Listen(r.Open(weft.Config{})).Addr().String()).Seize()()
	if e := next(); !strings.Contains(e.Msg, "cannot look") {
		t.Fatalf("%+v", e)
	}
}
