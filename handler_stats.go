package weft

import (
	"time"

	"github.com/weftcomm/weft/internal/diag/latency"
)

// HandlerStats counts what the handlers for one id have done.
type HandlerStats struct {
	ID int

	// Queued messages have arrived and wait for the handler. Running ones are in its hands.
	Queued, Running int

	// Failed counts the errors and panics of a ConcurrentHandler, its returns without a
	// reply, and the calls of Message.ReplyError.
	Failed uint64

	// NotStarted counts the calls and messages that arrived and were never handled: they
	// were given up, had too little time left, or met a shutdown or a close.
	NotStarted uint64

	// Abandoned counts the calls that were started, and whose callers did not wait for an answer.
	Abandoned uint64

	// Latency has the time from each start of the handler to its return. If a Handler takes
	// over 200,000 messages a second, as few as one in 128 is timed, and stands for the others.
	Latency Histogram
}

// Histogram counts durations.
type Histogram struct {
	Count uint64
	Sum   time.Duration

	// Buckets have bounds that double, from a microsecond to about a minute.
	Buckets []Bucket
}

// Bucket counts the durations of a Histogram that are at most UpTo, those of earlier buckets included.
type Bucket struct {
	UpTo  time.Duration
	Count uint64
}

func (n *Node) handlerStats() (all []HandlerStats) {
	for _, h := range n.engine.Handlers() {
		all = append(all, HandlerStats{
			ID: h.ID, Queued: h.Queued, Running: h.Running,
			Failed: h.Counts.Failed.Load(), NotStarted: h.Counts.NotStarted.Load(), Abandoned: h.Counts.Abandoned.Load(),
			Latency: histogramOf(&h.Counts.Latency),
		})
	}
	return all
}

func histogramOf(from *latency.Histogram) Histogram {
	counts, sum := from.Read()
	h := Histogram{Sum: sum, Buckets: make([]Bucket, latency.Buckets)}
	for i, count := range counts {
		h.Count += count
		if i < len(h.Buckets) {
			h.Buckets[i] = Bucket{UpTo: latency.Bound(i), Count: h.Count}
		}
	}
	return h
}
