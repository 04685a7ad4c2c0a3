package verbs

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// A lane is a queue pair on each rail, for one side's jobs of one kind. A request can be
// taken back only by destroying its queue pair, and an access to a closed region breaks
// that. So lanes are apart from the rails' own queue pairs, are opened when needed, and
// after any trouble are closed whole and opened anew, with the next epoch.
type lane struct {
	card    *card
	purpose purpose
	opener  bool // or else it is the far end of the peer's

	epoch uint32
	legs  []*leg // nil while it is closed
	up    bool
	part  int // the most bytes of a request

	refusal   error // why this epoch could not be opened
	refusedAt time.Duration

	jobs    []*job
	waiting queue // those that have more to post
	flying  int   // bytes
	broken  error // from a completion, which is no time to close
	refused bool  // by the peer's device, which has then done nothing more
}

// Atomic operations have a lane to themselves, so that no other job's end leaves their
// outcome unknown.
type purpose uint8

const (
	forMessages purpose = iota // the opener receives
	forAccess
	forAtomics
	purposes
)

// news is all that one side knows of the lanes. Each replaces the last.
type news struct {
	Opened   [purposes]laneNews `json:"opened"`
	Accepted [purposes]laneNews `json:"accepted"`
}

type laneNews struct {
	Epoch   uint32   `json:"epoch,omitempty"`
	Legs    []legEnd `json:"legs,omitempty"` // none if it is closed
	Failure string   `json:"failure,omitempty"`
}

func (l *lane) news() laneNews {
	n := laneNews{Epoch: l.epoch}
	for _, g := range l.legs {
		n.Legs = append(n.Legs, g.end)
	}
	if l.refusal != nil && !l.opener {
		n.Failure = l.refusal.Error()
	}
	return n
}

func (c *card) HasControl() bool { return c.hasNews }

func (c *card) TakeControl() []byte {
	var n news
	for p := range purposes {
		n.Opened[p], n.Accepted[p] = c.opened[p].news(), c.accepted[p].news()
	}
	c.hasNews = false
	text, _ := json.Marshal(n) // its types all can be
	return text
}

func (c *card) HandleControl(text []byte) error {
	var n news
	if json.Unmarshal(text, &n) != nil {
		return errors.New("malformed news of its queue pairs")
	}
	for p := range purposes {
		c.accepted[p].hearOpener(n.Opened[p])
		c.opened[p].hearAnswer(n.Accepted[p])
	}
	return nil
}

var (
	errClosedByPeer = errors.New("the peer closed the queue pairs, as it does to cancel a transfer")
	errOtherRails   = errors.New("the two sides have different rails")
	errFirstRail    = errors.New("the first rail has failed, and another device's atomic operations would not exclude its own")
)

func (l *lane) open() {
	l.epoch++
	l.refusal = errNoRail
	for _, r := range l.card.rails {
		if r == nil || l.purpose == forAtomics && l.legs != nil {
			continue
		}
		l.refusal = l.addLeg(r)
		if l.refusal != nil {
			break
		}
	}
	l.refuse(l.refusal)
}

// refuse closes a lane that is being opened, if there is a reason to.
func (l *lane) refuse(why error) {
	if why != nil {
		l.close(why)
		l.refusal, l.refusedAt = why, sys.Now()
	}
}

func (l *lane) hearOpener(n laneNews) {
	if n.Epoch != l.epoch || len(n.Legs) == 0 {
		l.close(errClosedByPeer)
	}
	if n.Epoch == l.epoch {
		return
	}
	l.epoch, l.refusal = n.Epoch, nil
	if len(n.Legs) == 0 {
		return
	}
	l.card.hasNews = true
	for _, theirs := range n.Legs {
		err := errOtherRails
		if i := theirs.Rail; i >= 0 && i < len(l.card.rails) && l.card.rails[i] != nil && l.legOn(l.card.rails[i]) == nil {
			err = errFirstRail
			if i == 0 || l.purpose != forAtomics || l.card.rails[i].device.Atomics == ibverbs.GlobalAtomics {
				err = l.addLeg(l.card.rails[i])
			}
		}
		l.refuse(err)
		if err != nil {
			return
		}
	}
	l.refuse(l.connect(n.Legs))
}

func (l *lane) hearAnswer(n laneNews) {
	switch {
	case n.Epoch != l.epoch || l.legs == nil:
	case len(n.Legs) == 0 && n.Failure != "":
		l.refuse(wire.OnPeer(n.Failure))
	case len(n.Legs) == 0:
		l.close(errClosedByPeer)
	case !l.up:
		l.refuse(l.connect(n.Legs))
	}
}

// minPart lets a round fit in a queue pair.
const minPart = wire.MaxRound / (legDepth / 2)

func (l *lane) connect(theirs []legEnd) error {
	if !slices.EqualFunc(l.legs, theirs, func(g *leg, e legEnd) bool { return g.end.Rail == e.Rail }) {
		return errOtherRails
	}
	l.part = wire.MaxRound
	for i, g := range l.legs {
		l.part = min(l.part, g.end.MaxMessage, theirs[i].MaxMessage)
		if l.part < minPart {
			return fmt.Errorf("a device's messages have at most %d bytes, and %d are needed", l.part, minPart)
		}
		if err := g.connect(theirs[i]); err != nil {
			return err
		}
	}
	l.up = true
	return nil
}

func (l *lane) legOn(r *qpRail) *leg {
	for _, g := range l.legs {
		if g.rail == r {
			return g
		}
	}
	return nil
}

// close returns when the devices touch no job's memory any more. The jobs come back undone.
func (l *lane) close(why error) {
	if l.legs == nil {
		return
	}
	if l.broken != nil {
		why = l.broken
	}
	for _, g := range l.legs {
		g.close()
	}
	for len(l.jobs) > 0 {
		j := l.jobs[0]
		j.err = why
		if j.Opcode == transport.OpAtomic && j.pending > 0 && !l.refused {
			j.err = fmt.Errorf("%w: %w", transport.ErrUnknown, why)
		}
		l.end(j)
	}
	*l = lane{card: l.card, purpose: l.purpose, opener: l.opener, epoch: l.epoch}
	l.card.hasNews, l.card.stirred = true, true
}
