package ofi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// Set-up goes in rounds. In each, both sides propose an end on each of their next devices, and the ends are paired
// in order. Both test each pair, and report the outcomes. While rails are lacking and either side has a device that
// has not been tried, another round follows.
const maxRounds = 3

// token is a set-up message: a proposal, or a report.
type token struct {
	Protocol protocol `json:"protocol,omitzero"`
	Rails    int      `json:"rails,omitempty"`
	Ends     []end    `json:"ends,omitempty"`

	Failures []string `json:"failures,omitempty"` // For each pair this says why it has failed, or is empty.
	Retired  []int    `json:"retired,omitempty"`  // These pairs are to be tried again, on the sender's next endpoints.
	Untried  bool     `json:"untried,omitempty"`  // The sender has a device that has not been tried.
}

var errMalformedToken = errors.New("the peer's token is malformed")

// setup is the state of one side while it connects.
type setup struct {
	*node
	transport.Setup
	link     *packet.Link
	standby  *standby
	protocol protocol
	wanted   int

	untried, suspects []option // A suspect was in a pair that failed, which may have been the peer's fault.
	rails             []*rail
	offers            map[*rail]bulkOffer // These are the rails' offers for large transfers.
	failure           error               // This is the first reason why a device is not in use.
}

func (n *node) connect(s transport.Setup) (transport.Link, error) {
	options, err := n.options(s.Context, s.Local().String())
	if err != nil {
		return nil, err
	}
	link, err := n.port.New(s)
	if err != nil {
		return nil, err
	}
	link.Timeout = n.Timeout
	link.LimitWindow(window)
	x := &setup{
		node: n, Setup: s, link: link, protocol: protocolOf(options[0].Offer), wanted: n.Rails,
		untried: n.doubtfulLast(options), offers: map[*rail]bulkOffer{}, standby: newStandby(n),
	}
	link.OnClose = x.standby.close
	for round, again := 0, true; again && round < maxRounds && err == nil; round++ {
		again, err = x.round()
	}
	if err == nil && len(x.rails) == 0 {
		err = cmp.Or(x.failure, errors.New("the peer has proposed no device"))
	}
	if err != nil {
		link.Close()
		return nil, err
	}
	m := newMover(n, link, x.rails, x.offers)
	link.Mover, link.PolledMover = m, m
	standby := x.standby
	link.OnClose = func() {
		standby.close()
		m.close()
	}
	return link, nil
}

// round sets some rails up, and reports whether another round is to follow.
func (x *setup) round() (again bool, err error) {
	var proposed []*rail
	defer func() {
		for _, r := range proposed {
			r.Close()
		}
	}()
	theirs, err := x.exchange(func(theirs *token) (token, error) {
		if theirs != nil {
			if err := x.accept(*theirs); err != nil {
				return token{}, err
			}
		}
		proposed = x.propose()
		mine := token{Protocol: x.protocol, Rails: x.Rails}
		for _, r := range proposed {
			mine.Ends = append(mine.Ends, r.end())
		}
		if len(proposed)+len(x.rails) == 0 {
			return mine, x.failure
		}
		return mine, nil
	})
	if err == nil {
		err = x.accept(theirs)
	}
	if err != nil {
		return false, err
	}
	pairs := proposed[:min(len(proposed), len(theirs.Ends), x.wanted-len(x.rails))]
	for _, r := range slices.Backward(proposed[len(pairs):]) {
		x.untried = slices.Insert(x.untried, 0, r.device.option)
	}
	outcomes, untried, err := x.testPairs(pairs, theirs.Ends)
	if err != nil {
		return false, err
	}
	for _, why := range outcomes {
		r := proposed[0]
		proposed = proposed[1:]
		if err := x.settle(r, why); err != nil {
			return false, err
		}
	}
	failed := slices.ContainsFunc(outcomes, func(err error) bool { return err != nil })
	return failed && untried, nil
}

// accept checks the peer's proposal.
func (x *setup) accept(theirs token) error {
	if theirs.Protocol != x.protocol {
		return fmt.Errorf("one side has %v, and the other %s", x.protocol, wire.Printable(theirs.Protocol.String()))
	}
	if theirs.Rails < max(len(x.rails), 1) {
		return errMalformedToken
	}
	x.wanted = min(x.wanted, theirs.Rails)
	return nil
}

// propose opens a rail on each of the next devices, and passes over those that cannot be opened.
func (x *setup) propose() (rails []*rail) {
	for len(x.rails)+len(rails) < x.wanted && len(x.untried)+len(x.suspects) > 0 {
		from := &x.untried
		if len(x.untried) == 0 {
			from = &x.suspects
		}
		o := (*from)[0]
		*from = (*from)[1:]
		r, err := x.open(o)
		if err != nil {
			x.passOver(o, err)
		} else {
			rails = append(rails, r)
		}
	}
	return rails
}

func (x *setup) open(o option) (*rail, error) {
	bulk, err := o.bulkOffer(x.Context)
	if err != nil {
		return nil, err
	}
	r, err := x.newRail(x.link, func() (*device, error) { return x.useDevice(x.Context, o) })
	if err != nil {
		return nil, err
	}
	// The link's own block is registered now, so that a failure costs only this device.
	if _, _, err := x.link.TestPacket(r); err != nil {
		r.Close()
		return nil, err
	}
	x.offers[r] = bulk
	return r, nil
}

func (x *setup) passOver(o option, why error) {
	x.link.PassOver(o.String(), why)
	unexplained := x.failure == nil || errors.Is(x.failure, errRetired)
	if unexplained || headroom.IsShortage(why) && !headroom.IsShortage(x.failure) {
		x.failure = fmt.Errorf("%v: %w", o, why)
	}
}

// testPairs tests rails against the peer's ends, and returns the outcomes on which both sides agree. untried says
// that either has a device left.
func (x *setup) testPairs(rails []*rail, ends []end) (outcomes []error, untried bool, err error) {
	for i, r := range rails {
		r.setFault(r.connect(ends[i]))
		r.beginTest(1)
	}
	if err := awaitTests(x.Context, rails); err != nil {
		return nil, false, err
	}
	mine := token{Untried: len(x.untried) > 0, Failures: make([]string, len(rails))}
	outcomes = make([]error, len(rails))
	for i, r := range rails {
		if outcomes[i] = r.Fault(); outcomes[i] != nil {
			mine.Failures[i] = fmt.Sprintf("%.300s", outcomes[i])
		}
		if errors.Is(outcomes[i], errRetired) {
			mine.Retired, mine.Untried = append(mine.Retired, i), true
		}
	}
	theirs, err := x.exchange(func(*token) (token, error) { return mine, nil })
	if err != nil || len(theirs.Failures) != len(rails) {
		return nil, false, cmp.Or(err, errMalformedToken)
	}
	for i, why := range theirs.Failures {
		switch {
		case slices.Contains(theirs.Retired, i):
			outcomes[i] = fmt.Errorf("on the peer, %w", errRetired)
		case why != "" && outcomes[i] == nil:
			outcomes[i] = wire.OnPeer(why)
		}
	}
	return outcomes, mine.Untried || theirs.Untried, nil
}

// awaitTests polls rails until each has failed, or has passed its own test and answered the peer's. Some providers
// connect only now. It fails only with the context's error.
func awaitTests(ctx context.Context, rails []*rail) error {
	for began := sys.Now(); ; time.Sleep(min(max((sys.Now()-began)/16, 20*time.Microsecond), 2*time.Millisecond)) {
		waits := false
		for _, r := range rails {
			packets, err := r.Poll(nil)
			for _, p := range packets { // The peer sends none before the end of set-up.
				r.Repost(p.ID)
			}
			peerWaits := (!r.hasAnswered || r.Sending()) && sys.Now()-began < maxTestWait
			waits = waits || err == nil && (!r.Tested() || peerWaits)
		}
		if !waits || ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// settle adds a rail to the link, or if it has failed, closes it.
func (x *setup) settle(r *rail, why error) error {
	if why == nil {
		r.standby = x.standby
		x.rails = append(x.rails, r)
		return x.link.Add(r)
	}
	if errors.Is(why, errRetired) { // The next round has the same device, and one side has a new endpoint.
		x.failure = cmp.Or(x.failure, why)
		x.untried = slices.Insert(x.untried, 0, r.device.option)
		r.Close()
		return nil
	}
	x.noteFailure(r.device)
	x.passOver(r.device.option, why)
	x.suspects = append(x.suspects, r.device.option)
	r.Close()
	return nil
}

// exchange sends a token and returns the peer's. The dialler has the listener's before it makes its own.
func (x *setup) exchange(build func(theirs *token) (token, error)) (theirs token, err error) {
	var known *token
	if x.Dialled {
		if theirs, err = x.receiveToken(); err != nil {
			return theirs, err
		}
		known = &theirs
	}
	mine, err := build(known)
	if err != nil {
		return theirs, err
	}
	text, _ := json.Marshal(mine) // This type always marshals.
	if err := x.Tokens.SendToken(text); err != nil || x.Dialled {
		return theirs, err
	}
	return x.receiveToken()
}

func (x *setup) receiveToken() (t token, err error) {
	text, err := x.Tokens.ReceiveToken()
	if err == nil && json.Unmarshal(text, &t) != nil {
		err = errMalformedToken
	}
	return t, err
}
