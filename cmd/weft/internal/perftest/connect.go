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

// retries is perftest's count. For a receiver that is not ready it means no limit.
const retries = 7

// equip makes the memory and the lanes, and shares the queues among them.
func (x *session) equip() error {
	if err := x.memory.open(x.port.Device, x.Settings, x.terms); err != nil {
		return err
	}
	for range x.Threads {
		x.lanes = append(x.lanes, &lane{Settings: x.Settings})
	}
	for i := range x.Pairs {
		q := &queue{source: x.memory.address + uintptr(i*x.memory.slot), target: x.memory.address + uintptr((x.Pairs+i)*x.memory.slot), queueKey: queueKey}
		l := x.laneOf(i)
		x.queues, l.queues = append(x.queues, q), append(l.queues, q)
	}
	for _, l := range x.lanes {
		if err := l.open(x.port.Device, x.memory.Key); err != nil {
			return err
		}
	}
	return nil
}

func (x *session) laneOf(queue int) *lane { return x.lanes[queue%len(x.lanes)] }

// makeQP gives queue i its QP.
func (x *session) makeQP(i int, create func(*ibverbs.Device, ibverbs.Shape) (ibverbs.QP, error)) (err error) {
	q := x.queues[i]
	q.QP, err = create(x.port.Device, x.laneOf(i).shape(x.port.number))
	if err != nil {
		return fmt.Errorf("making %v queue pair %d of %d (-c, -q, -t, -r): %w", x.Service, i+1, x.Pairs, ibverbs.Explain(err, "it", 64*x.TxDepth))
	}
	if q.MaxInline < x.Inline {
		return fmt.Errorf("%s does not send %d bytes inline (-I); it takes %d", x.port.Name, x.Inline, q.MaxInline)
	}
	if i == 0 || q.MaxInline < x.inline {
		x.inline = min(q.MaxInline, x.wantInline())
	}
	q.mine = record{
		LID: x.port.LID, Reads: uint16(x.port.reads(x.Settings)), QP: q.Number, PSN: rand.Uint32N(1 << 24),
		Key: x.memory.RemoteKey, Address: uint64(q.target),
	}
	if x.port.gid != nil {
		q.mine.GID = x.port.gid.Raw
	}
	return nil
}

func (x *session) stock() error {
	for _, l := range x.lanes {
		if err := l.stock(x.terms); err != nil {
			return err
		}
	}
	return nil
}

func (x *session) makePairs() error {
	for i := range x.queues {
		if err := x.makeQP(i, (*ibverbs.Device).NewQP); err != nil {
			return err
		}
	}
	return x.stock()
}

// makeManagedPairs is makePairs for -R, which connects them too.
func (x *session) makeManagedPairs() (err error) {
	x.manager, err = newManager(x.control.ctx, x.Settings, x.Service)
	if err != nil {
		return err
	}
	if !x.client() {
		if err := x.manager.listen(x.Pairs); err != nil {
			return err
		}
	}
	if _, err := x.swap(step{what: "the call to connect"}, record{}); err != nil {
		return err
	}
	for i := range x.queues {
		if err := x.manage(i); err != nil {
			return fmt.Errorf("queue pair %d of %d: %w", i+1, x.Pairs, err)
		}
	}
	x.manager.stopListening()
	if x.saysHello() {
		err = x.hello()
	}
	if err == nil {
		_, err = x.swap(step{what: "word of the connections"}, record{})
	}
	if err == nil {
		err = x.stock()
	}
	return err
}

func (x *session) manage(i int) (err error) {
	q := x.queues[i]
	q.queueKey = rdmacm.QueueKey
	equip := func(id rdmacm.ID) (rdmacm.Terms, error) {
		if _, port, gid := id.Place(); port != x.port.number || gid != x.managedGID {
			return rdmacm.Terms{}, errors.New("it came by another port than the first connection")
		}
		err := x.makeQP(i, id.NewQP)
		if err == nil && x.saysHello() && !x.client() {
			err = x.lanes[0].postReceives(0, 1)
		}
		reads := uint8(x.port.reads(x.Settings) * int(flag(x.Fetches())))
		return rdmacm.Terms{ReadsIn: reads, ReadsOut: reads, QP: q.Number}, err
	}
	if !x.client() {
		return x.manager.accept(x.Timeout, equip)
	}
	e, err := x.manager.dial(equip)
	if err == nil && x.Service == ibverbs.UD {
		q.peer.QP = e.QP
		q.ah, err = x.port.NewAH(e.Path)
	}
	return err
}

// saysHello reports whether the client begins with a datagram, from which perftest's server learns where it is.
func (s *Settings) saysHello() bool { return s.CM && s.Service == ibverbs.UD && s.Latency }

func (x *session) hello() error {
	l := x.lanes[0]
	if x.client() {
		if err := l.postHello(); err != nil {
			return err
		}
	}
	for began := time.Now(); x.control.ctx.Err() == nil; time.Sleep(time.Millisecond) {
		found, err := l.call.Poll(l.cq, l.desk.completions[:])
		switch {
		case len(found) > 0 && found[0].Status != 0:
			return l.explain(&found[0])
		case len(found) > 0 || err != nil:
			return err
		case time.Since(began) > x.Timeout:
			return fmt.Errorf("the client's first datagram did not come in %v (--timeout); %s", x.Timeout, sameFlags)
		}
	}
	return ErrInterrupted
}

// swap is perftest's one kind of exchange after the greeting. It serves as a barrier too.
func (x *session) swap(s step, mine record) (record, error) {
	if x.CM {
		return exchangeBinary(x.control, s, mine)
	}
	return exchangeText(x.control, s, mine, x.port.gid != nil)
}

// barrier returns when the peer has come as far. It must name its first QP.
func (x *session) barrier(s step) error { return x.confirm(s, x.queues[0]) }

func (x *session) confirm(s step, q *queue) error {
	theirs, err := x.swap(s, q.mine)
	if err == nil && theirs.QP != q.peer.QP {
		return fmt.Errorf("the two ends differ: the peer has more queue pairs (-q) than the %d here, or runs another program", x.Pairs)
	}
	return err
}

// introduce exchanges the QPs' records and connects them, in the order of the program.
func (x *session) introduce() error {
	ready := step{what: "word that the queue pairs are ready"}
	if x.Latency && x.Verb != Send {
		if _, err := x.swap(ready, x.queues[0].mine); err != nil {
			return err
		}
	}
	for i, q := range x.queues {
		var err error
		q.peer, err = x.swap(step{what: "queue pairs"}, q.mine)
		if err != nil {
			return err
		}
		if i > 0 && q.peer.QP == x.queues[0].peer.QP {
			return mismatch([]string{differs("the number of queue pairs (-q)", fmt.Sprint(x.Pairs), fmt.Sprint(i))})
		}
	}
	for _, q := range x.queues {
		if err := x.join(q); err != nil {
			return err
		}
	}
	order := slices.Concat(x.queues, x.queues[:1])
	if x.Verb == Send {
		order = slices.Concat(x.queues[:1], x.queues)
	}
	for _, q := range order {
		if err := x.confirm(ready, q); err != nil {
			return err
		}
	}
	return nil
}

// join connects a QP to its peer.
func (x *session) join(q *queue) (err error) {
	path := ibverbs.Path{Port: uint8(x.port.number), LID: q.peer.LID, ServiceLevel: uint8(x.ServiceLevel)}
	if g := x.port.gid; g != nil {
		path.Global, path.GID, path.GIDIndex, path.HopLimit, path.TrafficClass = true, q.peer.GID, uint8(g.Index), 255, uint8(x.TrafficClass)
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
			Path: path, MTU: x.terms.mtu, Number: q.peer.QP, SendPSN: q.mine.PSN, RecvPSN: q.peer.PSN, Timeout: uint8(x.QPTimeout), Retries: retries,
			ReadsIn: uint8(q.mine.Reads), ReadsOut: uint8(min(int(cmp.Or(q.peer.Reads, 1)), x.port.Reads, 255)),
		})
	}
	if err != nil {
		return fmt.Errorf("%w; the peer's port, %s, may not be reachable from this one (-d, -i, -x)", err, q.peer.port(path.Global))
	}
	return nil
}
