package perf

import (
	"sync"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
)

// readingPeriod is how often each thread gives a Reading.
const readingPeriod = time.Second

// Reading is how far one thread has come since its run began.
type Reading struct {
	Thread     int
	Iterations int64
	Elapsed    time.Duration
	Percentile float64 // of the time for a message, in microseconds, at the case's rank
}

// timeline follows the threads of a run. Each adds to it when it looks up from
// its loop, so no other goroutine has to wake that often.
type timeline struct {
	lanes    []*lane
	readings chan Reading // one that finds it full is dropped

	mu         sync.Mutex
	began      time.Duration
	iterations int64   // the sum of counted
	counted    []int64 // for each thread
	due        []time.Duration
	slicer     results.Slicer
}

func newTimeline(lanes []*lane) *timeline {
	n := len(lanes)
	return &timeline{lanes: lanes, readings: make(chan Reading, 4*n), began: sys.Now(), counted: make([]int64, n), due: make([]time.Duration, n)}
}

// count takes a thread's iterations so far.
func (t *timeline) count(thread int, m *meter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if more := m.iterations - t.counted[thread]; more > 0 { // a failed round takes some back
		t.iterations, t.counted[thread] = t.iterations+more, m.iterations
	}
	t.slicer.Note(sys.Now()-t.began, t.iterations*t.lanes[thread].test.messages())
}

// look is count, and gives a Reading if one is due. Only the thread itself may call it.
func (t *timeline) look(thread int, m *meter) {
	t.count(thread, m)
	elapsed := m.last - m.began
	if elapsed < t.due[thread]+readingPeriod {
		return
	}
	t.due[thread] = elapsed
	l := t.lanes[thread]
	select {
	case t.readings <- Reading{thread, m.iterations, elapsed, l.micros(m.percentile(l.rank()))}:
	default:
	}
}
