package verbs

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft/internal/transport"
)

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

func TestRailThatComesBackCostsNoPauseOnEitherSide(t *testing.T) {
	m := newMover(Config{}, []*qpRail{{}})
	m.rails[0] = nil
	if _, err := m.Ready(transport.OpRecv); !errors.Is(err, errNoRail) {
		t.Fatalf("with no rail, Ready gave %v", err)
	}
	set := &m.accepted[forMessages]
	set.handleOpenerState(qpSetState{Epoch: 1, QueuePairs: []qpInfo{{Rail: 0}}})
	if state := set.state(); state.Epoch != 1 || state.Failure != "" || !m.HasControl() {
		t.Errorf("a peer that has the rail sooner is told %+v", state)
	}
	m.addRail(new(qpRail))
	if err := m.opened[forMessages].openErr; err != nil {
		t.Errorf("with the rail back, transfers are still refused with %v", err)
	}
}
