package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/rdmacm"
)

// retries is perftest's value for retry_cnt and rnr_retry. For rnr_retry, 7 means no limit.
const retries = 7

// allocate registers the memory, creates a group for each thread, and deals the QPs out to the groups. The QPs
// themselves are created later.
func (x *session) allocate() error {
	if err := x.memory.open(x.port.Device, x.Settings, x.agreed); err != nil {
		return err
	}
	for range x.Threads {
		x.groups = append(x.groups, &qpGroup{Settings: x.Settings})
	}
	for i := range x.Pairs {
		q := &queuePair{
			source:   x.memory.address + uintptr(i*x.memory.slot),
			target:   x.memory.address + uintptr((x.Pairs+i)*x.memory.slot),
			queueKey: queueKey,
		}
		g := x.groupOf(i)
		x.qps, g.qps = append(x.qps, q), append(g.qps, q)
	}
	for _, g := range x.groups {
		if err := g.open(x.port.Device, x.memory.LKey); err != nil {
			return err
		}
	}
	return nil
}

func (x *session) groupOf(index int) *qpGroup { return x.groups[index%len(x.groups)] }

// createQP creates QP i with the given function, and fills in its description for the peer.
func (x *session) createQP(i int, create func(*ibverbs.Device, ibverbs.QPConfig) (ibverbs.QP, error)) (err error) {
	q := x.qps[i]
	q.QP, err = create(x.port.Device, x.groupOf(i).qpShape(x.port.number))
	if err != nil {
		err = ibverbs.Explain(err, "it", 64*x.TxDepth)
		return fmt.Errorf("making %v queue pair %d of %d (-c, -q, -t, -r): %w", x.Service, i+1, x.Pairs, err)
	}
	if q.MaxInline < x.Inline {
		return fmt.Errorf("%s does not send %d bytes inline (-I); it takes %d", x.port.Name, x.Inline, q.MaxInline)
	}
	if i == 0 || q.MaxInline < x.inline {
		x.inline = min(q.MaxInline, x.wantInline())
	}
	q.mine = qpInfo{
		LID: x.port.LID, Reads: uint16(x.port.reads(x.Settings)), QP: q.Number, PSN: rand.Uint32N(1 << 24),
		Key: x.memory.RKey, Address: uint64(q.target),
	}
	if x.port.gid != nil {
		q.mine.GID = x.port.gid.Raw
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
		if err := x.createQP(i, (*ibverbs.Device).NewQP); err != nil {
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
		found, err := g.call.PollCQ(g.cq, g.buffers.completions[:])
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
	if x.CM {
		return exchangeBinary(x.control, s, mine)
	}
	return exchangeText(x.control, s, mine, x.port.gid != nil)
}

// barrier returns when the peer has reached the same step. The peer must send the description of its first QP,
// or else the two ends are out of step.
func (x *session) barrier(s step) error { return x.confirm(s, x.qps[0]) }

func (x *session) confirm(s step, q *queuePair) error {
	theirs, err := x.exchangeQPInfo(s, q.mine)
	if err == nil && theirs.QP != q.peer.QP {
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
	for i, q := range x.qps {
		var err error
		q.peer, err = x.exchangeQPInfo(step{what: "queue pairs"}, q.mine)
		if err != nil {
			return err
		}
		if i > 0 && q.peer.QP == x.qps[0].peer.QP {
			return mismatch([]string{differs("the number of queue pairs (-q)", fmt.Sprint(x.Pairs), fmt.Sprint(i))})
		}
	}
	for _, q := range x.qps {
		if err := x.connectQP(q); err != nil {
			return err
		}
	}
	order := slices.Concat(x.qps, x.qps[:1])
	if x.Verb == Send {
		order = slices.Concat(x.qps[:1], x.qps)
	}
	for _, q := range order {
		if err := x.confirm(ready, q); err != nil {
			return err
		}
	}
	return nil
}

// connectQP connects a QP to its peer. For UD it also creates the address handle.
func (x *session) connectQP(q *queuePair) (err error) {
	path := ibverbs.Path{Port: uint8(x.port.number), LID: q.peer.LID, ServiceLevel: uint8(x.ServiceLevel)}
	if g := x.port.gid; g != nil {
		path.Global, path.GID, path.GIDIndex = true, q.peer.GID, uint8(g.Index)
		path.HopLimit, path.TrafficClass = 255, uint8(x.TrafficClass)
		here, there := netip.AddrFrom16(g.Raw).Unmap(), netip.AddrFrom16(q.peer.GID).Unmap()
		if !x.CM && here.Is4() != there.Is4() {
			return fmt.Errorf("the GID is %v here and %v at the peer; -x must pick two of one family", here, there)
		}
	}
	if x.Service == ibverbs.UD && (!x.CM || !x.client()) {
		q.ah, err = x.port.NewAH(path)
	}
	if err == nil && !x.CM {
		err = q.Connect(ibverbs.Route{
			Path: path, MTU: x.agreed.mtu, Number: q.peer.QP, SendPSN: q.mine.PSN, RecvPSN: q.peer.PSN,
			Timeout: uint8(x.QPTimeout), Retries: retries,
			ReadsIn: uint8(q.mine.Reads), ReadsOut: uint8(min(int(cmp.Or(q.peer.Reads, 1)), x.port.Reads, 255)),
		})
	}
	if err != nil {
		return fmt.Errorf("%w; the peer's port, %s, may not be reachable from this one (-d, -i, -x)",
			err, q.peer.port(path.Global))
	}
	return nil
}
