package verbs

import "testing"

// The peer does not answer such a set, so nothing else would make the waiting operations call Ready again.
func TestSetThatClosesBeforeItIsAnnouncedWakesTheMover(t *testing.T) {
	r := &qpRail{}
	m := newMover(Config{}, []*qpRail{r})
	set := &m.opened[forMessages]
	set.epoch, set.qps = 1, []*queuePair{{set: set, rail: r}}
	m.dropRail(r)
	if !m.HasCompletions() {
		t.Fatal("the mover reports no work")
	}
}
