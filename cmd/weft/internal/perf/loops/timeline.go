package loops

import (
	"runtime"
	"sync"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
)

const (
	readingPeriod  = time.Second // Each thread gives a reading this often.
	progressPeriod = 100 * time.Millisecond
)

// timeline follows the progress of a case's workers. Each updates it at its own checkpoints, so no
// other goroutine has to wake that often.
type timeline struct {
	workers  []*worker
	readings chan perf.Reading // A reading is dropped if this is full.

	mu          sync.Mutex
	began       time.Duration
	iterations  int64           // This is the sum of counted.
	counted     []int64         // This has the iterations of each thread.
	lastReading []time.Duration // This has the time of each thread's last reading.
	slicer      results.Slicer
	peak        peakMeter
}

func newTimeline(workers []*worker) *timeline {
	n := len(workers)
	return &timeline{
		workers: workers, readings: make(chan perf.Reading, 4*n), began: sys.Now(),
		counted: make([]int64, n), lastReading: make([]time.Duration, n),
		peak: newPeakMeter(workers[0].Plan, runtime.GOMAXPROCS(0)),
	}
}

// count records a thread's iterations so far.
func (t *timeline) count(thread int, m *meter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if more := m.iterations - t.counted[thread]; more > 0 { // A round that fails lowers its count.
		t.iterations, t.counted[thread] = t.iterations+more, m.iterations
	}
	elapsed, messages := sys.Now()-t.began, t.iterations*t.workers[thread].Spec.Messages()
	t.slicer.Note(elapsed, messages)
	t.peak.note(elapsed, messages)
}

// checkpoint calls count, and sends a Reading if one is due. Only the thread itself may call it.
func (t *timeline) checkpoint(thread int, m *meter) {
	t.count(thread, m)
	elapsed := m.last - m.began
	if elapsed < t.lastReading[thread]+readingPeriod {
		return
	}
	t.lastReading[thread] = elapsed
	w := t.workers[thread]
	micros := w.micros(m.percentile(w.Rank()))
	select {
	case t.readings <- perf.Reading{Thread: thread, Iterations: m.iterations, Elapsed: elapsed, Percentile: micros}:
	default:
	}
}

// showProgress reports the share of the case that is done, and passes on the readings, until the
// returned function is called.
func (t *timeline) showProgress(first *meter, progress func(share float64), reading func(perf.Reading)) func() {
	cs := t.workers[0].Case
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		began, ticker := time.Now(), time.NewTicker(progressPeriod)
		defer ticker.Stop()
		for {
			select {
			case <-stop:
				return
			case r := <-t.readings:
				reading(r)
			case <-ticker.C:
			}
			share := 0.0
			if cs.Duration > 0 {
				share = float64(time.Since(began)) / float64(cs.Duration)
			}
			if cs.Iterations > 0 {
				share = max(share, float64(first.count.Load())/float64(cs.Iterations))
			}
			progress(min(share, 1))
		}
	}()
	return func() { close(stop); <-stopped }
}
