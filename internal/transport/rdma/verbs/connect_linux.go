package verbs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// token is a set-up message. The listener offers its addresses. Then in each round the dialler picks pairs and
// gives its end of each, the listener gives its ends, and the dialler sends test packets over each rail. Its next
// token says which rails work, and begins another round if it has further pairs.
type token struct {
	Addresses []address `json:"addresses,omitempty"`
	Rails     int       `json:"rails,omitempty"`
	Ends      []end     `json:"ends,omitempty"` // These are the sender's ends in the round under way.
	Next      []end     `json:"next,omitempty"` // These are the dialler's ends in a new round.
}

// end is one side of a rail, or why it has none.
type end struct {
	Address address `json:"address"`
	Peer    int     `json:"peer"` // An index of the listener's addresses.
	QP      uint32  `json:"qp"`
	PSN     uint32  `json:"psn"`
	Window  int     `json:"window,omitempty"` // The most packets that it may be sent unconsumed, or 0 for the usual.
	Failure string  `json:"failure,omitempty"`

	Shortage bool `json:"shortage,omitempty"` // The failure is a lack of some resource, which may pass.
}

// attempt is a rail that is being set up.
type attempt struct {
	end
	rail *qpRail // It is nil once the attempt has failed.
	err  error

	theirs  end
	test    []byte // This is a test packet of the full size.
	testKey packet.Key
}

func (a *attempt) fail(err error) {
	if err != nil && a.Failure == "" {
		a.err, a.Failure, a.Shortage = err, err.Error(), headroom.IsShortage(err)
		if a.rail != nil {
			a.rail.Close()
		}
		a.rail = nil
	}
}

// failures joins several errors into one, whose text is one line.
type failures []error

func (f failures) Unwrap() []error { return f }

func (f failures) Error() string { return strings.ReplaceAll(errors.Join(f...).Error(), "\n", "; ") }

// setup is the state of one side while it connects.
type setup struct {
	*node
	ctx      context.Context
	tokens   transport.TokenExchange
	link     *packet.Link
	mine     []address
	attempts []*attempt
	round    []*attempt // These are the attempts of the round under way.
}

func (n *node) connect(s transport.Setup) (_ transport.Link, err error) {
	x := &setup{node: n, ctx: s.Context, tokens: s.Tokens}
	all, err := n.addresses()
	if err != nil {
		return nil, err
	}
	x.mine = offered(place(all, topology.Self, n.Rails, s.Local()))
	x.link, err = n.port.New(s)
	if err != nil {
		return nil, err
	}
	if s.Dialled {
		err = x.dial()
	} else {
		err = x.accept()
	}
	var reasons failures
	var rails []*qpRail
	var distances []topology.Distance
	for _, a := range x.attempts {
		a.fail(err)
		if a.rail == nil {
			x.link.PassOver(a.Address.String(), a.err)
			reasons = append(reasons, fmt.Errorf("%v: %w", a.Address, a.err))
		} else {
			x.link.LimitWindow(cmp.Or(a.theirs.Window, packet.MaxWindow))
			distances = append(distances, gpuDistance(a.Address, a.theirs.Address))
			rails, err = append(rails, a.rail), x.link.Add(a.rail)
		}
	}
	if err == nil && len(reasons) == len(x.attempts) {
		err = reasons
	}
	if err != nil {
		x.link.Close()
		return nil, err
	}
	m := newMover(n.Config, rails)
	x.link.Mover, x.link.OnClose = m, m.keepDevices()
	m.markSpares(distances)
	return x.link, nil
}

func (x *setup) dial() error {
	offer, err := x.receiveToken()
	if err != nil {
		return err
	}
	c := &chooser{mine: x.mine, most: min(x.Rails, offer.Rails), spread: topology.Self.IsPlaced()}
	c.theirs = offer.Addresses[:min(len(offer.Addresses), maxAddresses)]
	c.suspect = x.history.suspects(c.mine, c.theirs, sys.Now())
	pairs := c.next(false)
	if len(pairs) == 0 {
		return c.whyNone()
	}
	wait, deadline := x.allotTime()
	for len(pairs) > 0 {
		if err := x.tryPairs(pairs, wait); err != nil {
			return err
		}
		x.record(c, pairs, wait)
		left := deadline - sys.Now()
		c.over = c.over || left < wait
		pairs = c.next(left < 2*wait)
	}
	x.reportSuspects(c)
	return x.sendToken(token{Ends: endsOf(x.round)})
}

// These bound the wait for a route that may not exist.
const (
	minTestWait = 250 * time.Millisecond
	maxTestWait = 2 * time.Second
)

// allotTime returns how long a round waits for its test packets, and when the last must be over. That leaves half of
// the handshake's time to the next transport.
func (x *setup) allotTime() (wait, deadline time.Duration) {
	total := (maxRounds + 1) * maxTestWait
	if at, ok := x.ctx.Deadline(); ok {
		total = min(total, time.Until(at)/2)
	}
	wait = total * 9 / 10 / maxRounds // The rest is for making queue pairs.
	return min(max(wait, minTestWait), maxTestWait, x.Timeout, total), sys.Now() + total
}

// tryPairs is the dialler's part of a round.
func (x *setup) tryPairs(pairs []pair, wait time.Duration) error {
	t := token{Ends: endsOf(x.round)}
	x.round = nil
	for _, p := range pairs {
		x.begin(x.mine[p.mine]).Peer = p.theirs
	}
	t.Next = endsOf(x.round)
	if err := x.sendToken(t); err != nil {
		return err
	}
	if _, err := x.receiveEnds(x.connectQP); err != nil {
		return err
	}
	return x.testRails(wait)
}

// record tells the chooser and the node's history how a round's pairs have fared, in that time.
func (x *setup) record(c *chooser, pairs []pair, wait time.Duration) {
	for i, p := range pairs {
		switch a := x.round[i]; {
		case a.rail != nil:
			c.working = append(c.working, p)
			x.history.forgive(c.mine[p.mine], c.theirs[p.theirs])
		case a.Shortage:
			c.over = true // Another pair would need as much.
		case wait < x.Timeout/2 && wait < maxTestWait/2: // One lost packet may have been enough.
			c.failed = append(c.failed, p)
		default:
			c.failed = append(c.failed, p)
			x.history.add(c.mine[p.mine], c.theirs[p.theirs], a.err, sys.Now())
		}
	}
}

// reportSuspects gives the reason for each port that has not been tried, since it has failed lately.
func (x *setup) reportSuspects(c *chooser) {
	var reported []address
	for _, a := range x.attempts {
		reported = append(reported, a.Address)
	}
	for _, p := range c.untried() {
		if at := c.mine[p.mine]; c.suspect[p] != nil && !slices.ContainsFunc(reported, at.sharesPort) {
			reported = append(reported, at)
			x.link.PassOver(at.String(), fmt.Errorf("in a recent handshake, %w", c.suspect[p]))
		}
	}
}

var errNotOffered = errors.New("the peer chose rails that were not offered")

func (x *setup) accept() error {
	if err := x.sendToken(token{Addresses: x.mine, Rails: x.Rails}); err != nil {
		return err
	}
	for round := 0; ; round++ {
		next, err := x.receiveEnds(func(*attempt, end) {})
		if err != nil || len(next) == 0 && round > 0 {
			return err
		}
		rails := len(next)
		for _, a := range x.attempts {
			rails += count(a.rail != nil)
		}
		if len(next) == 0 || rails > x.Rails || round == maxRounds {
			return errNotOffered
		}
		if err := x.acceptPairs(next); err != nil {
			return err
		}
	}
}

// acceptPairs is the listener's part of a round.
func (x *setup) acceptPairs(ends []end) error {
	x.round = nil
	for _, theirs := range ends {
		if theirs.Peer < 0 || theirs.Peer >= len(x.mine) {
			return errNotOffered
		}
		if a := x.begin(x.mine[theirs.Peer]); a.adoptFailure(theirs) {
			a.rail.expectsTest = true
			x.connectQP(a, theirs)
		}
	}
	return x.sendToken(token{Ends: endsOf(x.round)})
}

// begin creates a rail at one of this side's addresses.
func (x *setup) begin(at address) *attempt {
	a := &attempt{end: end{Address: at}}
	var err error
	a.rail, err = x.newRail(at, &x.link.Waker)
	if err == nil {
		a.end = a.rail.end()
		a.test, a.testKey, err = x.link.TestPacket(a.rail)
	}
	a.fail(err)
	x.attempts, x.round = append(x.attempts, a), append(x.round, a)
	return a
}

// adoptFailure fails the attempt if the peer's end has failed, and reports whether the rail is still good.
func (a *attempt) adoptFailure(theirs end) bool {
	switch {
	case theirs.Failure == "":
	case theirs.Shortage:
		a.fail(fmt.Errorf("%w: %w", headroom.ErrLimit, wire.OnPeer(theirs.Failure)))
	default:
		a.fail(wire.OnPeer(theirs.Failure))
	}
	return a.rail != nil
}

func (x *setup) connectQP(a *attempt, theirs end) {
	a.theirs = theirs
	a.fail(a.rail.connect(theirs))
}

// connect connects the rail's queue pair to the peer's.
func (r *qpRail) connect(theirs end) error {
	from, to := r.at, theirs.Address
	partition, err := from.indexFor(to.partitions)
	if err != nil {
		return err
	}
	if from.Kind == infiniBand && !from.sharesSubnet(to) {
		to.ByGID, to.LID = true, to.routerLID()
	}
	r.route = ibverbs.Route{
		Path: ibverbs.Path{
			Port: uint8(from.Port), GIDIndex: uint8(from.Index), Global: from.ByGID || to.ByGID,
			GID: to.GID.As16(), LID: to.LID, HopLimit: 64,
			TrafficClass: from.trafficClass, ServiceLevel: r.node.ServiceLevel,
		},
		MTU: min(from.MTU, to.MTU), Number: theirs.QP, SendPSN: r.psn, RecvPSN: theirs.PSN,
		Timeout: timeoutCode(r.node.Timeout), Retries: retries, Partition: partition,
	}
	return r.qp.Connect(r.route)
}

// testRails sends two test packets over each rail of the round, and keeps the rails on which the peer's device
// acknowledges both. The first has one byte, which tells a missing route from one that drops large packets. It
// fails only with the context's error.
func (x *setup) testRails(wait time.Duration) error {
	for _, a := range x.round {
		if a.rail != nil {
			a.rail.Send(a.test[:1], a.testKey, false)
			a.rail.Send(a.test, a.testKey, true)
			a.rail.Flush()
		}
	}
	deadline := sys.Now() + wait
	for _, a := range x.round {
		for a.isUnderTest() {
			if err := x.ctx.Err(); err != nil {
				return err
			}
			a.checkTest(sys.Now() > deadline)
			if a.isUnderTest() {
				time.Sleep(50 * time.Microsecond)
			}
		}
	}
	return nil
}

func (a *attempt) isUnderTest() bool { return a.rail != nil && a.rail.completed < a.rail.posted }

var (
	errNoAnswer = errors.New(
		"a packet to the peer's device got no answer: there may be no route between the two addresses")
	errNoLargeAnswer = errors.New("a small packet reached the peer's device, and a large one got no answer: " +
		"the path drops large packets because its MTU is below the port's")
)

// checkTest takes in the rail's completions. late says that the time for them is up.
func (a *attempt) checkTest(late bool) {
	a.rail.discard()
	a.fail(a.rail.Fault())
	switch {
	case !late || !a.isUnderTest():
	case a.rail.completed == 0:
		a.fail(errNoAnswer)
	default:
		a.fail(errNoLargeAnswer)
	}
}

func endsOf(attempts []*attempt) (all []end) {
	for _, a := range attempts {
		all = append(all, a.end)
	}
	return all
}

// receiveEnds reads the peer's end of each rail of the round, and calls good for each rail that works on both
// sides. It returns the peer's ends in the next round.
func (x *setup) receiveEnds(good func(*attempt, end)) (next []end, err error) {
	t, err := x.receiveToken()
	if err != nil || len(t.Ends) != len(x.round) {
		return nil, cmp.Or(err, errors.New("the peer speaks of other rails"))
	}
	for i, a := range x.round {
		if a.adoptFailure(t.Ends[i]) {
			good(a, t.Ends[i])
		}
	}
	return t.Next, nil
}

func (x *setup) sendToken(t token) error {
	text, err := json.Marshal(t)
	if err != nil {
		return err
	}
	return x.tokens.SendToken(text)
}

var errMalformedToken = errors.New("the peer's token is malformed")

func (x *setup) receiveToken() (t token, err error) {
	text, err := x.tokens.ReceiveToken()
	if err == nil && json.Unmarshal(text, &t) != nil {
		err = errMalformedToken
	}
	return t, err
}
