// Package eventlog passes a node's events to its logger. The code that meets an event may hold locks, and a logger
// is the user's code, so events wait in a queue for a goroutine that runs only while there are any.
package eventlog

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/container"
)

const (
	// maxQueued is how many events may wait for a slow logger.
	maxQueued = 1024

	// period is the time for which Kind.PerMinute holds.
	period = time.Minute
)

// Kind is a sort of event. Each has its own allowance, so that a flood of one hides no other.
type Kind struct {
	Topic     Topic
	Level     slog.Level
	Message   string
	PerMinute int
}

// Log is the queue of one node. Its zero value is ready, and it is safe for concurrent use.
type Log struct {
	// mu guards the rest. No other lock is taken under it.
	mu         sync.Mutex
	queue      container.FIFO[event]
	allowances map[Kind]*allowance
	writing    bool
	written    chan struct{} // It is closed when writing is cleared.
	closed     bool
}

type event struct {
	logger *slog.Logger
	topic  Topic
	record slog.Record
}

// allowance is what one Kind has used.
type allowance struct {
	since   time.Time // The current period began at this time.
	used    int
	omitted int // This many have been left out since the last that was queued.
}

// Add queues an event for logger, or for slog.Default if that is nil. It never waits. An event that is
// past a limit is left out, and counted in the attribute "omitted" of the next of its kind.
func (l *Log) Add(logger *slog.Logger, kind Kind, attrs ...slog.Attr) {
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return
	}
	a := l.allowanceAt(kind, now)
	if a.used >= kind.PerMinute || l.queue.Len() >= maxQueued {
		a.omitted++
		return
	}
	record := slog.NewRecord(now, kind.Level, kind.Message, 0)
	record.AddAttrs(attrs...)
	if a.omitted > 0 {
		record.AddAttrs(slog.Int("omitted", a.omitted))
	}
	a.used, a.omitted = a.used+1, 0
	l.queue.Push(event{logger, kind.Topic, record})
	if !l.writing {
		l.writing, l.written = true, make(chan struct{})
		go l.write()
	}
}

func (l *Log) allowanceAt(kind Kind, now time.Time) *allowance {
	if l.allowances == nil {
		l.allowances = map[Kind]*allowance{}
	}
	a := l.allowances[kind]
	if a == nil {
		a = &allowance{since: now}
		l.allowances[kind] = a
	}
	if now.Sub(a.since) >= period {
		a.since, a.used = now, 0
	}
	return a
}

// write logs events until there are none.
func (l *Log) write() {
	ctx, over := context.Background(), false
	defer func() {
		if !over { // The logger has ended this goroutine.
			go l.write()
		}
	}()
	for e, ok := l.next(); ok; e, ok = l.next() {
		handler := cmp.Or(e.logger, slog.Default()).Handler()
		if d, ok := handler.(demoter); ok && d.topics&e.topic != 0 {
			e.record.Level = slog.LevelDebug
		}
		if handler.Enabled(ctx, e.record.Level) {
			_ = handler.Handle(ctx, e.record) // A slog.Logger ignores this error too.
		}
	}
	over = true
}

func (l *Log) next() (e event, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writing = l.queue.Len() > 0
	if !l.writing {
		close(l.written)
		return e, false
	}
	return l.queue.Pop(), true
}

// Close returns when the queued events have been logged. Later ones are dropped. If the context ends first, so
// is the rest of the queue, and Close reports false. The logger may then still be at work on one event.
func (l *Log) Close(ctx context.Context) bool {
	l.mu.Lock()
	l.closed = true
	writing, written := l.writing, l.written
	l.mu.Unlock()
	if !writing {
		return true
	}
	select {
	case <-written:
		return true
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = container.FIFO[event]{}
	return false
}
