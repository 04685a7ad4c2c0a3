package verbs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// token is a set-up message. The listener offers its addresses. The dialler picks pairs, and gives its end of
// each. The listener gives its ends. The dialler sends a test packet over each rail, and says which arrived.
type token struct {
	Addresses []address `json:"addresses,omitempty"`
	Rails     int       `json:"rails,omitempty"`
	Ends      []end     `json:"ends,omitempty"`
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

	test       []byte // This is the test packet.
	testKey    packet.Key
	peerWindow int // See end.Window.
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
}

func (n *node) connect(s transport.Setup) (_ transport.Link, err error) {
	x := &setup{node: n, ctx: s.Context, tokens: s.Tokens}
	x.mine, err = addresses(n.Config, s.Local())
	if err != nil {
		return nil, err
	}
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
	for _, a := range x.attempts {
		a.fail(err)
		if a.rail == nil {
			x.link.PassOver(a.Address.String(), a.err)
			reasons = append(reasons, fmt.Errorf("%v: %w", a.Address, a.err))
		} else {
			x.link.LimitWindow(cmp.Or(a.peerWindow, packet.MaxWindow))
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
	return x.link, nil
}

func (x *setup) dial() error {
	offer, err := x.receiveToken()
	if err != nil {
		return err
	}
	theirs := offer.Addresses[:min(len(offer.Addresses), maxAddresses)]
	for _, p := range choose(x.mine, theirs, min(x.Rails, offer.Rails)) {
		x.begin(x.mine[p.mine]).Peer = p.theirs
	}
	if len(x.attempts) == 0 {
		return fmt.Errorf("no address of this side's can reach one of the peer's: this side's best is %v", x.mine[0])
	}
	if err := x.sendEnds(); err != nil {
		return err
	}
	if err := x.receiveEnds(x.connectQP); err != nil {
		return err
	}
	if err := x.testRails(); err != nil {
		return err
	}
	return x.sendEnds()
}

func (x *setup) accept() error {
	if err := x.sendToken(token{Addresses: x.mine, Rails: x.Rails}); err != nil {
		return err
	}
	choice, err := x.receiveToken()
	if err != nil {
		return err
	}
	for _, theirs := range choice.Ends {
		if len(choice.Ends) > x.Rails || theirs.Peer < 0 || theirs.Peer >= len(x.mine) {
			return errors.New("the peer chose rails that were not offered")
		}
		if a := x.begin(x.mine[theirs.Peer]); a.adoptFailure(theirs) {
			x.connectQP(a, theirs)
		}
	}
	if err := x.sendEnds(); err != nil {
		return err
	}
	return x.receiveEnds(func(*attempt, end) {})
}

// begin creates a rail at one of this side's addresses.
func (x *setup) begin(at address) *attempt {
	a := &attempt{end: end{Address: at}}
	var err error
	a.rail, err = x.newRail(at, &x.link.Waker)
	if err == nil {
		a.end = a.rail.end()
		a.test, a.testKey, err = x.link.TestPacket(a.rail, false)
	}
	a.fail(err)
	x.attempts = append(x.attempts, a)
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
	a.peerWindow = theirs.Window
	a.fail(a.rail.connect(theirs))
}

// connect connects the rail's queue pair to the peer's.
func (r *qpRail) connect(theirs end) error {
	from, to := r.at, theirs.Address
	partition, err := from.indexFor(to.partitions)
	if err != nil {
		return err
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

// maxTestWait bounds the wait for a route that may not exist.
const maxTestWait = 2 * time.Second

// testRails sends a test packet over each rail, and keeps those on which the peer's device acknowledges it.
// It fails only with the context's error.
func (x *setup) testRails() error {
	for _, a := range x.attempts {
		if a.rail != nil {
			a.rail.Send(a.test, a.testKey, false)
			a.rail.Flush()
		}
	}
	deadline := sys.Now() + min(x.Timeout, maxTestWait)
	for _, a := range x.attempts {
		for a.rail != nil && a.rail.completed == 0 {
			if err := x.ctx.Err(); err != nil {
				return err
			}
			late := sys.Now() > deadline
			a.rail.discard()
			err := a.rail.Fault()
			if err == nil && a.rail.completed == 0 && late {
				err = errors.New("a packet to the peer's device got no answer: there may be no route between the two addresses")
			}
			a.fail(err)
			if a.rail != nil && a.rail.completed == 0 {
				time.Sleep(50 * time.Microsecond)
			}
		}
	}
	return nil
}

func (x *setup) sendEnds() error {
	var t token
	for _, a := range x.attempts {
		t.Ends = append(t.Ends, a.end)
	}
	return x.sendToken(t)
}

// receiveEnds reads the peer's end of each rail, and calls good for each rail that works on both sides.
func (x *setup) receiveEnds(good func(*attempt, end)) error {
	t, err := x.receiveToken()
	if err != nil || len(t.Ends) != len(x.attempts) {
		return cmp.Or(err, errors.New("the peer speaks of other rails"))
	}
	for i, a := range x.attempts {
		if a.adoptFailure(t.Ends[i]) {
			good(a, t.Ends[i])
		}
	}
	return nil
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
