package shm

import "time"

// workingSetSizes lists how much of the payload area a writer may use before it restarts at the beginning. A
// writer starts with the first size. The smallest stays in a core's cache beside a large message, and must
// hold two frames beside what the reader has not reported. With the largest, cache lines leave the writer's
// core before they are read, and on some processors they come faster from the shared cache. Which is best
// depends on the processor and on the program, so a writer tries them.
var workingSetSizes = [...]uint32{1 << 20, areaSize, 256 << 10}

// These count the samples that a storeTuner takes.
const (
	// A trial lets the caches settle, and then times two samples.
	settleSamples = 3
	trialSamples  = settleSamples + 2

	// Each trial that changes nothing doubles the number of samples until the next.
	minSizeTrialGap = trialSamples
	maxSizeTrialGap = 256
)

// workingSet picks the fastest of workingSetSizes, by trying another now and then.
type workingSet struct {
	chosen int // An index of workingSetSizes.
	step   int // The distance from chosen to the size on trial, or 0 outside a trial.
	trials int

	samples, gap  int           // Samples since a trial began or ended, and samples between trials.
	last, settled time.Duration // The latest sample, and the sum of the two before the trial.
}

func (w *workingSet) bytes() uint32 { return workingSetSizes[(w.chosen+w.step)%len(workingSetSizes)] }

func (w *workingSet) trying() bool { return w.step != 0 }

// record takes one sample, and begins or ends a trial if that is due.
func (w *workingSet) record(sample time.Duration) {
	two := w.last + sample
	w.last = sample
	w.samples++
	switch {
	case !w.trying() && w.samples >= max(w.gap, minSizeTrialGap):
		w.step, w.settled, w.samples = 1+w.trials%(len(workingSetSizes)-1), two, 0
		w.trials++
	case w.trying() && w.samples == trialSamples:
		w.gap = min(2*max(w.gap, minSizeTrialGap), maxSizeTrialGap)
		if two < w.settled-w.settled/16 {
			w.chosen, w.gap = (w.chosen+w.step)%len(workingSetSizes), minSizeTrialGap
		}
		w.step, w.samples = 0, 0
	}
}
