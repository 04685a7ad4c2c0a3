package proto

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/wire"
)

// The model_ files are one simulation. From a seed it drives several engines with random
// calls, and holds what happens against the guarantees, which its failures name by number.
// This file runs the seeds.

var (
	seeds      = flag.Int("seeds", 1500, "how many simulated runs to check")
	firstSeed  = flag.Uint64("first", 0, "the seed of the first simulated run")
	goOn       = flag.Bool("all", false, "list every simulated run that fails, with no trace")
	traceLines = flag.Int("lines", 150, "how much of a failed run's trace to print")
)

// A run is the simulation of one seed.
type run struct {
	rng   *rand.Rand
	hosts []*host // dead ones too
	sides []*side // ended ones too
	areas []*area
	focus *side
	clock int // counts the calls

	succeeded *call // the latest, in this step

	calm      bool  // the network often comes to rest, before other traffic can make up for a lost wake-up
	chains    bool  // calls follow on those that succeed
	impatient bool  // receives are often cancelled while their bytes are on the way
	anyPeer   bool  // some receives name no peer
	weights   []int // of the actions, each with those before it
	tally     *tally
	tracing   bool
	trace     []string
}

// tally counts what has happened in some runs.
type tally struct {
	events map[event]int
	frames [wire.LastKind + 1]int
}

type event struct{ what, how string }

func newTally() *tally { return &tally{events: map[event]int{}} }

// breach is the panic that ends a run.
type breach string

func (r *run) fail(guarantee int, format string, args ...any) {
	panic(breach(fmt.Sprintf("guarantee %d: ", guarantee) + fmt.Sprintf(format, args...)))
}

func (r *run) ok(err error) {
	if err != nil {
		panic(err)
	}
}

// note counts an event, and traces it with whom or what it concerns.
func (r *run) note(subject fmt.Stringer, what, how string) {
	r.tally.events[event{what, how}]++
	if r.tracing {
		r.trace = append(r.trace, fmt.Sprintf("%v: %s %s", subject, what, how))
	}
}

func (r *run) oneIn(n int) bool { return r.rng.IntN(n) == 0 }

func pick[T any](r *run, choices ...T) T { return choices[r.rng.IntN(len(choices))] }

// size is under most, and often tiny.
func (r *run) size(most int) int { return r.rng.IntN(min(most, pick(r, 1, 20, 50, 250, most))) }

// An action is something that the program, the driver or the world does at one side.
type action struct {
	do     func(*run, *side)
	weight int
}

// rare is the most weight of an action that disturbs all that follows.
const rare = 5

// families is the actions, by the kind of traffic. The first is the driver's, which no run is without.
var families = [][]action{
	{{(*run).poll, 900}, {(*run).wait, 120}},
	{{(*run).cancel, 60}, {(*run).flush, 30}, {(*run).exchange, 14}, {(*run).rest, 6}, {(*run).requestStatus, 6}},
	{{(*run).send, 160}, {(*run).recv, 150}, {(*run).probe, 20}, {(*run).claim, 40}, {(*run).endClaim, 50}},
	{
		{(*run).attach, 12}, {(*run).detach, 4}, {(*run).put, 70}, {(*run).get, 40}, {(*run).add, 25}, {(*run).atomic, 15},
		{(*run).fence, 25}, {(*run).watch, 15}, {(*run).replaceArea, 5},
	},
	{
		{(*run).active, 80}, {(*run).handle, 110}, {(*run).reply, 30}, {(*run).continueHeld, 20},
		{(*run).toggleHandler, 4}, {(*run).drainHost, 1},
	},
	{{(*run).write, 40}, {(*run).read, 40}, {(*run).closeWrite, 1}},
	{{(*run).closeSide, 5}, {(*run).abort, 2}, {(*run).dial, 4}, {(*run).closeHost, 1},
		{(*run).kill, 2}, {(*run).stop, 3}, {(*run).garble, 5}},
}

var actions = slices.Concat(families...)

// newRun gives each seed a mix of its own, since a run that does everything alike
// seldom goes far in any one direction.
func newRun(seed uint64, t *tally, tracing bool) *run {
	r := &run{rng: rand.New(rand.NewPCG(seed, 1)), tally: t, tracing: tracing}
	r.anyPeer, r.chains, r.calm = !r.oneIn(3), r.oneIn(2), r.oneIn(4)
	r.impatient = r.oneIn(2)
	total, narrow := 0, r.oneIn(2)
	for i, family := range families {
		leftOut := narrow && i > 1 && r.oneIn(2)
		for _, a := range family {
			switch {
			case i == 0:
				total += a.weight * pick(r, 1, 2, 4, 8)
			case leftOut:
			case a.weight <= rare:
				total += a.weight * pick(r, 0, 0, 1, 1, 2, 4)
			default:
				total += a.weight * pick(r, 0, 2, 2, 2, 4, 8)
			}
			r.weights = append(r.weights, total)
		}
	}
	return r
}

// chain does at once what a program does next when a call has succeeded. Only then does
// it show whether the call has kept its promise, or other traffic has done so for it.
func (r *run) chain(c *call) {
	switch c.kind {
	case Send, Active, StreamWrite:
		r.flush(c.side)
	case Put, Atomic:
		pick(r, r.fence, r.fence, r.flush)(c.side)
	case Fence:
		r.put(c.side)
	case Flush:
		pick(r, r.send, r.flush, r.put)(c.side)
	default:
	}
	r.observe(c.host)
}

func (r *run) step() {
	if r.focus == nil || r.oneIn(15) || r.focus.gone && r.oneIn(4) {
		r.focus = pick(r, r.sides...)
		for try := 0; try < 3 && r.focus.gone; try++ {
			r.focus = pick(r, r.sides...)
		}
	}
	s := pick(r, r.focus, r.focus.peer)
	if h := s.host; h.dead || h.stopped {
		if h.stopped && r.oneIn(30) {
			h.stopped = false
			r.note(h, "node", "goes on")
		}
		s = s.peer
		if s.host.dead || s.host.stopped {
			r.focus = nil
			return
		}
	}
	i, _ := slices.BinarySearch(r.weights, 1+r.rng.IntN(r.weights[len(r.weights)-1]))
	times := 1
	if actions[i].weight > rare && r.oneIn(15) {
		times += r.rng.IntN(10)
	}
	for range times {
		actions[i].do(r, s)
		r.observe(s.host)
		for c := r.succeeded; r.chains && c != nil && c.host == s.host && !s.host.dead && r.oneIn(2); c = r.succeeded {
			r.succeeded = nil
			r.chain(c)
		}
		r.succeeded = nil
	}
	r.cancelMidway(s.host)
	if r.calm && i >= len(families[0]) && r.oneIn(5) {
		r.rest(s)
	}
}

// play returns what went wrong, if anything did.
func (r *run) play() (failure string) {
	defer func() {
		switch v := recover().(type) {
		case nil:
		case breach:
			failure = string(v)
		default:
			failure = fmt.Sprintf("guarantee 10: %v\n%s", v, debug.Stack())
		}
	}()
	r.build()
	for range 50 + r.rng.IntN(1200) {
		r.step()
	}
	r.finish()
	return ""
}

// expected is what a thousand runs must show, or else the simulation has stopped reaching it.
var expected = map[string]string{
	"link": "plain, socket, in memory, with movers, with stripes, to itself, beside another",
	"node": "starts, restarts, stops, goes on, drains, closes, dies",
	"side": "asks for status, closes, aborts, sends garbage, is accused, ends with all handed over, " +
		"ends undelivered, closes its stream, detaches",
	"region":     "opens, closes, is refused after a restart",
	"handler":    "is set, is removed, skips a payload, fetches again, finds its call ended",
	"worker":     "hires, skips a message, is stalled or goes on, retires",
	"late call":  "need not wait, waits in vain",
	"held reply": "is fetched, is dropped",
	"give back": "to the sender, before any byte, with bytes kept, " +
		"with a round unconfirmed, again, to a receive that had matched",
	"waits": "for message credit, for byte credit, for a handler, for channel credit, " +
		"for a reader, for a stopped peer, for an answer's turn",
	"fast path": "send, post, receive, complete, put, active, next, write, read",
	"mover":     "moved a message, made an access, registered a region",
	"put frame": "RoundCTS, Confirm, CTS, Withdraw",
	"get frame": "RoundCTS, Confirm, CTS, Decline",
	"receive":   "from any peer, from a lost peer",

	"claim":     "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"claimed":   claimedEvents,
	"send":      "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"sync send": "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"recv":      "begins, succeeds, cancelled, interrupted, peer lost, peer closed, closed, truncated",
	"probe":     "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"flush":     "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused, no handler",
	"fence":     "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"attach":    "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused",
	"put":       "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused",
	"get":       "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused",
	"atomic":    "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused",
	"fetch-op":  "begins, succeeds, cancelled, peer lost, peer closed, closed, key refused",
	"watch":     "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"active":    "begins, succeeds, cancelled, peer lost, peer closed, closed, no handler",
	"call": "begins, succeeds, cancelled, interrupted, peer lost, peer closed, closed, no handler, truncated, " +
		"too late, expired, handler failed, refused, no memory, is known not to have started",
	"reply":       "begins, succeeds, cancelled, peer lost, peer closed, closed, abandoned",
	"fetch":       "begins, succeeds, cancelled, interrupted, peer lost, closed, truncated",
	"listen":      "begins, succeeds, closed",
	"stream read": "begins, succeeds, cancelled, peer lost, peer closed, closed",
	"write":       "begins, succeeds, cancelled, peer lost, peer closed, closed",
}

// missing lists what is expected and has not happened.
func (t *tally) missing() (events []string) {
	for what, list := range expected {
		for how := range strings.SplitSeq(list, ", ") {
			if t.events[event{what, how}] == 0 {
				events = append(events, what+" "+how)
			}
		}
	}
	for kind, name := range frameNames {
		if name != "" && t.frames[kind] == 0 {
			events = append(events, "a frame of kind "+name)
		}
	}
	return events
}

func (t *tally) String() string {
	var b strings.Builder
	last := ""
	byText := func(a, b event) int { return cmp.Compare(a.what+"\n"+a.how, b.what+"\n"+b.how) }
	for _, e := range slices.SortedFunc(maps.Keys(t.events), byText) {
		if e.what != last {
			last = e.what
			b.WriteString("\n" + e.what + ":")
		}
		fmt.Fprintf(&b, " %s %d,", e.how, t.events[e])
	}
	b.WriteString("\nframes:")
	for kind, name := range frameNames {
		if name != "" {
			fmt.Fprintf(&b, " %s %d,", name, t.frames[kind])
		}
	}
	return b.String()
}

func TestGuaranteesHoldInSimulation(t *testing.T) {
	count, total := uint64(*seeds), newTally()
	if testing.Short() {
		count /= 5
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		if failure := newRun(seed, total, false).play(); failure != "" {
			if *goOn {
				t.Errorf("seed %d breaks %s", seed, failure)
				continue
			}
			r := newRun(seed, total, true)
			r.play()
			t.Fatalf("the last of %d events:\n%s\n\nseed %d breaks %s\nTo replay it, add -first %[3]d -seeds 1", len(r.trace),
				strings.Join(r.trace[max(len(r.trace)-*traceLines, 0):], "\n"), seed, failure)
		}
	}
	t.Log(total)
	if missing := total.missing(); count >= 1000 && len(missing) > 0 {
		t.Fatalf("no run had these: %q", missing)
	}
}

func TestASeedReplays(t *testing.T) {
	for seed := range uint64(60) {
		first, second := newRun(seed, newTally(), true), newRun(seed, newTally(), true)
		if first.play() != second.play() || len(first.trace) == 0 || !slices.Equal(first.trace, second.trace) {
			t.Fatalf("seed %d gave two different runs", seed)
		}
	}
}
