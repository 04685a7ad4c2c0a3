package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/rdmacm"
)

// allocate registers the memory, creates a group for each thread, and deals the QPs out to the groups. The QPs
// themselves are created later.
func (x *session) allocate() error {
	if err := x.memory.open(x.port.Device, x.Settings, x.agreed, x.report.note); err != nil {
		return err
	}
	for range x.Threads {
		x.groups = append(x.groups, &qpGroup{Settings: x.Settings})
	}
	for i := range x.Pairs {
		q := &queuePair{region: x.memory.regionOf(i), queueKey: queueKey}
		q.source, q.target = x.memory.slotsOf(i)
		if x.Validate {
			q.validator = x.newValidator(i)
		}
		g := x.groupOf(i)
		x.qps, g.qps = append(x.qps, q), append(g.qps, q)
	}
	for _, g := range x.groups {
		if err := g.open(x.port.Device); err != nil {
			return err
		}
	}
	return x.settleInline()
}

func (x *session) groupOf(index int) *qpGroup { return x.groups[index%len(x.groups)] }

// portOf returns the port of QP i.
func (x *session) portOf(i int) *port {
	if x.DualPort && i >= x.Pairs/2 {
		return &x.secondPort
	}
	return &x.port
}

// newQP creates a QP that the connection manager has no part in.
func (x *session) newQP(d *ibverbs.Device, c ibverbs.QPConfig) (ibverbs.QP, error) {
	switch {
	case x.Service == ibverbs.SRD:
		return d.NewSRDQP(c, x.opcode(), uint8(x.ServiceLevel))
	case x.Service == ibverbs.XRC && (x.requester() || x.hasInboundQP()):
		return d.NewXRCInitiator(c)
	case x.Service == ibverbs.XRC:
		return d.NewXRCTarget(c)
	}
	return d.NewQP(c)
}

func (x *session) cannotCreate(i int, err error) error {
	err = ibverbs.Explain(err, "it", 64*x.TxDepth)
	return fmt.Errorf("making %v queue pair %d of %d (-c, -q, -t, -r): %w", x.Service, i+1, x.Pairs, err)
}

// settleInline finds how many bytes the QPs send inline. A device does not report its limit, so QPs are created to
// search for it.
func (x *session) settleInline() (err error) {
	falls := func(size int) bool {
		qp, failure := x.newQP(x.port.Device, x.groups[0].qpShape(x.port.number, size))
		err = cmp.Or(err, failure)
		qp.Close()
		return qp.MaxInline < size
	}
	if x.inline = x.wantInline(); x.inline == 0 || !falls(x.inline) {
		return nil
	}
	x.inline = sort.Search(x.inline, falls) - 1
	switch {
	case err != nil:
		return x.cannotCreate(0, err)
	case x.Inline != Unset:
		return fmt.Errorf("%s does not send %d bytes inline (-I); it takes %d", x.port.Name, x.Inline, x.inline)
	}
	return nil
}

// createQP creates QP i with the given function, and fills in its description for the peer.
func (x *session) createQP(i int, create func(*ibverbs.Device, ibverbs.QPConfig) (ibverbs.QP, error)) (err error) {
	q, p := x.qps[i], x.portOf(i)
	q.QP, err = create(p.Device, x.groupOf(i).qpShape(p.number, x.inline))
	if err != nil {
		return x.cannotCreate(i, err)
	}
	x.inline = min(x.inline, q.MaxInline)
	q.mine = qpInfo{
		LID: p.LID, Reads: uint16(p.reads(x.Settings)), QP: q.Number, PSN: rand.Uint32N(1 << 24),
		Key: q.region.RKey, Address: uint64(q.target), SRQ: x.groupOf(i).srqNumber,
	}
	if p.gid != nil {
		q.mine.GID = p.gid.Raw
	}
	if x.hasInboundQP() {
		return x.createInboundQP(i)
	}
	return nil
}

func (x *session) fillReceiveQueues() error {
	for _, g := range x.groups {
		if err := g.fillReceiveQueues(x.agreed); err != nil {
			return err
		}
	}
	return nil
}

func (x *session) createQueuePairs() error {
	for i := range x.qps {
		if err := x.createQP(i, x.newQP); err != nil {
			return err
		}
	}
	return x.fillReceiveQueues()
}

// createQueuePairsByCM is createQueuePairs for -R. The connection manager also connects the QPs.
func (x *session) createQueuePairsByCM() (err error) {
	x.cm, err = newManager(x.control.ctx, x.Settings, x.Service)
	if err != nil {
		return err
	}
	if !x.client() {
		if err := x.cm.listen(x.Pairs); err != nil {
			return err
		}
	}
	if _, err := x.exchangeQPInfo(step{what: "the call to connect"}, qpInfo{}); err != nil {
		return err
	}
	for i := range x.qps {
		if err := x.connectQPByCM(i); err != nil {
			return fmt.Errorf("queue pair %d of %d: %w", i+1, x.Pairs, err)
		}
	}
	x.cm.stopListening()
	if x.sendsHello() {
		err = x.exchangeHello()
	}
	if err == nil {
		_, err = x.exchangeQPInfo(step{what: "word of the connections"}, qpInfo{})
	}
	if err == nil {
		err = x.fillReceiveQueues()
	}
	return err
}

func (x *session) connectQPByCM(i int) (err error) {
	q := x.qps[i]
	q.queueKey = rdmacm.QueueKey
	createQP := func(id rdmacm.ID) (rdmacm.ConnParam, error) {
		if _, port, gid := id.LocalDevice(); port != x.port.number || gid != x.cmGID {
			return rdmacm.ConnParam{}, errors.New("it came by another port than the first connection")
		}
		err := x.createQP(i, id.NewQP)
		if err == nil && x.sendsHello() && !x.client() {
			err = x.groups[0].postReceives(0, 1)
		}
		reads := uint8(x.port.reads(x.Settings) * int(bit(x.Fetches())))
		return rdmacm.ConnParam{ReadsIn: reads, ReadsOut: reads, QP: q.Number}, err
	}
	if !x.client() {
		return x.cm.accept(x.Timeout, createQP)
	}
	e, err := x.cm.dial(createQP)
	if err == nil && x.Service == ibverbs.UD {
		q.peer.QP = e.QP
		q.ah, err = x.port.NewAH(e.Path)
	}
	return err
}

// sendsHello reports whether the client begins with a datagram, from which perftest's server learns the
// client's address.
func (s *Settings) sendsHello() bool { return s.CM && s.Service == ibverbs.UD && s.Latency }

func (x *session) exchangeHello() error {
	g := x.groups[0]
	if x.client() {
		if err := g.postHello(); err != nil {
			return err
		}
	}
	for began := time.Now(); x.control.ctx.Err() == nil; time.Sleep(time.Millisecond) {
		found, err := g.call.PollCQ(g.cq, g.buffers.completions)
		switch {
		case len(found) > 0 && found[0].Status != 0:
			return g.explain(&found[0])
		case len(found) > 0 || err != nil:
			return err
		case time.Since(began) > x.Timeout:
			return fmt.Errorf("the client's first datagram did not come in %v (--timeout); %s", x.Timeout, sameFlags)
		}
	}
	return ErrInterrupted
}

// exchangeQPInfo is the exchange that perftest uses after the handshake, both to describe QPs and as a barrier.
func (x *session) exchangeQPInfo(s step, mine qpInfo) (qpInfo, error) {
	if x.CMControl {
		return exchangeBinary(x.control, s, mine, x.agreed.wideQPInfo)
	}
	return exchangeText(x.control, s, mine, x.port.gid != nil)
}

// qpExchange is one exchange of descriptions: what this end sends, and where it keeps the peer's.
type qpExchange struct {
	mine   qpInfo
	theirs *qpInfo
}

// listExchanges returns the exchanges in perftest's order. With inbound QPs, each end first describes those that post,
// which are the peers of the other's inbound ones.
func (x *session) listExchanges() []qpExchange {
	all := make([]qpExchange, x.describedPairs())
	for i, q := range x.qps {
		if q.inbound == nil {
			all[i] = qpExchange{q.mine, &q.peer}
		} else {
			all[i], all[x.Pairs+i] = qpExchange{q.mine, &q.inbound.peer}, qpExchange{q.inbound.mine, &q.peer}
		}
	}
	return all
}

// barrier returns when the peer has reached the same step. The peer must send the description of its first QP,
// or else the two ends are out of step.
func (x *session) barrier(s step) error { return x.confirm(s, x.exchanges[0]) }

func (x *session) confirm(s step, e qpExchange) error {
	theirs, err := x.exchangeQPInfo(s, e.mine)
	if err == nil && theirs.QP != e.theirs.QP {
		return fmt.Errorf("the two ends differ: the peer has more queue pairs (-q) than the %d here, "+
			"or runs another program", x.Pairs)
	}
	return err
}

// connectQueuePairs exchanges the descriptions of the QPs, and connects them. The exchanges come in the order that
// perftest's program of the same name uses.
func (x *session) connectQueuePairs() error {
	ready := step{what: "word that the queue pairs are ready"}
	if x.Latency && x.Verb != Send {
		if _, err := x.exchangeQPInfo(ready, x.qps[0].mine); err != nil {
			return err
		}
	}
	x.exchanges = x.listExchanges()
	for i, e := range x.exchanges {
		var err error
		*e.theirs, err = x.exchangeQPInfo(step{what: "queue pairs"}, e.mine)
		if err != nil {
			return err
		}
		if i > 0 && e.theirs.QP == x.exchanges[0].theirs.QP {
			return mismatch([]string{differs("the number of queue pairs (-q)", fmt.Sprint(len(x.exchanges)), fmt.Sprint(i))})
		}
	}
	if err := x.checkPeersGroup(); err != nil {
		return err
	}
	for i, q := range x.qps {
		err := x.connectQP(i, q)
		if err == nil && q.inbound != nil {
			err = x.connectQP(i, q.inbound)
		}
		if err != nil {
			return err
		}
	}
	order := slices.Concat(x.exchanges, x.exchanges[:1])
	if x.Verb == Send {
		order = slices.Concat(x.exchanges[:1], x.exchanges)
	}
	for _, e := range order {
		if err := x.confirm(ready, e); err != nil {
			return err
		}
	}
	return nil
}
