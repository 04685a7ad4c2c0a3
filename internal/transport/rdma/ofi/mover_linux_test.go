package ofi

import (
	"errors"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// moverWithRail returns a mover in a session in software, on an endpoint with no provider and no bounce buffer.
func moverWithRail() (*mover, *bulkRail) {
	m := &mover{waker: new(packet.Waker)}
	e := &bulkEndpoint{domain: new(bulkDomain), members: map[*bulkRail]struct{}{}}
	r := e.join(m, 0)
	m.session = session{live: true, up: true, emulatesReads: true, rails: []*bulkRail{r}}
	return m, r
}

func TestIDOfAFailedRequestIsNotUsedAgain(t *testing.T) {
	_, r := moverWithRail()
	e := r.endpoint
	e.requests, e.outstanding, r.outstanding = []request{{rail: r}, {rail: r}}, 2, 2
	e.complete(libfabric.Completion{ID: 0, Err: errStalled})
	if taken, err := r.post(request{}, new(libfabric.Request)); taken || !errors.Is(err, errNoIDs) || !e.failed() {
		t.Fatalf("with no id left, post returned %v and %v", taken, err)
	}
	e.complete(libfabric.Completion{ID: 1})
	if !slices.Equal(e.free, []int{1}) {
		t.Fatalf("the free ids are %v", e.free)
	}
}

func TestRegionIsRegisteredForPeersAlone(t *testing.T) {
	if got := accessFor(mrcache.Access{Write: true, Remote: wire.CanWrite}); got != libfabric.AccessRemoteWrite {
		t.Fatalf("a region that peers may only write has the access %#x", got)
	}
}

func TestOperationWaitsOnlyForItsOwnLinksBounceBuffers(t *testing.T) {
	m, r := moverWithRail()
	op := m.newOp(&transport.MoverOp{Opcode: transport.OpWrite})
	op.written[0], r.accesses = 1, 1
	if m.postFlushes(op) || op.err != nil {
		t.Fatalf("with an access pending, the operation did not wait, and has the error %v", op.err)
	}
	r.accesses = 0
	if !m.postFlushes(op) || !errors.Is(op.err, errNoBounce) {
		t.Fatalf("with none pending, the operation has the error %v", op.err)
	}
}

func TestTargetPollsUntilThePeersSessionIsOver(t *testing.T) {
	m, _ := moverWithRail()
	m.grant()
	if m.Busy() {
		t.Fatal("a grant alone keeps the link polling")
	}
	m.session = session{}
	if !m.Busy() || m.NeedsPeer() {
		t.Fatalf("after this side's session, Busy is %v and NeedsPeer %v", m.Busy(), m.NeedsPeer())
	}
	m.endGrant(false)
	if m.Busy() {
		t.Fatal("the link polls after the peer's session")
	}
}

func TestTransferThatCompletesNothingStopsCountingAsMoving(t *testing.T) {
	m, _ := moverWithRail()
	if m.Moving() {
		t.Fatal("a mover with no operation is moving")
	}
	m.active[sendQueue] = 1
	if !m.Moving() {
		t.Fatal("a transfer that has just begun is not moving")
	}
	m.movedAt = sys.Now() - movingTime
	if m.Moving() {
		t.Fatal("a transfer that has completed nothing of late is moving")
	}
}
