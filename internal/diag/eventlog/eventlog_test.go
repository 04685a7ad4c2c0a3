package eventlog

import (
	"context"
	"log/slog"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestEventsPastTheLimitAreCountedInTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		var l Log
		logger := slog.New(slog.NewTextHandler(&out, nil))
		kind := Kind{Topic: Refusals, Level: slog.LevelWarn, Message: "refused", PerMinute: 2}
		for range 7 {
			l.Add(logger, kind)
		}
		time.Sleep(period)
		l.Add(logger, kind)
		l.Close(t.Context())
		l.Add(logger, kind)
		synctest.Wait()
		if text := out.String(); strings.Count(text, "\n") != 3 || !strings.HasSuffix(text, "omitted=5\n") {
			t.Fatalf("the log is\n%s", text)
		}
	})
}

func TestDemoteQuietensOnlyItsTopics(t *testing.T) {
	var out strings.Builder
	var l Log
	logger := Demote(Demote(slog.New(slog.NewTextHandler(&out, nil)), Departures), Refusals)
	logger.Warn("direct")
	for topic, message := range map[Topic]string{Departures: "lost", Fallbacks: "slower", Refusals: "refused"} {
		l.Add(logger, Kind{Topic: topic, Level: slog.LevelWarn, Message: message, PerMinute: 1})
	}
	l.Close(t.Context())
	if text := out.String(); strings.Count(text, "\n") != 2 || !strings.Contains(text, "slower") {
		t.Fatalf("the log is\n%s", text)
	}
}

// exitingWriter ends its goroutine, as testing.T.Fatal does.
type exitingWriter struct{ records *int }

func (w exitingWriter) Write([]byte) (int, error) {
	*w.records++
	runtime.Goexit()
	return 0, nil
}

func TestLoggerThatEndsItsGoroutineStillGetsLaterEvents(t *testing.T) {
	var l Log
	records := 0
	for range 3 {
		l.Add(slog.New(slog.NewTextHandler(exitingWriter{&records}, nil)), Kind{PerMinute: 3})
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if !l.Close(ctx) || records != 3 {
		t.Errorf("the logger got %d of 3 events", records)
	}
}
