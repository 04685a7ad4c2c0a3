package verbs

import "testing"

// The peer does not answer such a lane, so nothing else would have its jobs ask again.
func TestLaneThatClosesBeforeItsNewsStirsTheCard(t *testing.T) {
	r := &qpRail{}
	c := newCard(Config{}, []*qpRail{r})
	l := &c.opened[forMessages]
	l.epoch, l.legs = 1, []*leg{{lane: l, rail: r}}
	c.lose(r)
	if !c.HasCompletions() {
		t.Fatal("the card is at rest")
	}
}
