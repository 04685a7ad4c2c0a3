package rdma

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what the endpoints of a node share.

// connectMany gives x that many endpoints to y.
func connectMany(r *rig.Rig, x, y *weft.Node, count int) (dialled []*weft.Endpoint) {
	r.Helper()
	address := r.Listen(y).Addr().String()
	dialled = make([]*weft.Endpoint, count)
	var dials errgroup.Group
	dials.SetLimit(8)
	for i := range dialled {
		dials.Go(func() (err error) {
			dialled[i], err = x.Dial(r.Ctx, address)
			return err
		})
	}
	r.OK(dials.Wait())
	return dialled
}

// echoAll has every endpoint make a call at once, and checks the replies.
func echoAll(r *rig.Rig, endpoints []*weft.Endpoint, size int) {
	r.Helper()
	calls := make([]weft.Request, len(endpoints))
	for i, ep := range endpoints {
		r.OK(ep.StartCallAlloc(r.Ctx, &calls[i], 0, nil, weft.Bytes(rig.Payload(i, size))))
	}
	for i := range calls {
		r.Wait(&calls[i])
		r.Same(fmt.Sprint("reply ", i), calls[i].Reply().Payload, rig.Payload(i, size))
	}
}

func echoServer(r *rig.Rig, cfg weft.Config) *weft.Node {
	r.Helper()
	node := r.Open(cfg)
	r.OK(node.Serve(0, 16, func(ctx context.Context, in *weft.Incoming) error {
		payload, err := in.Payload(ctx)
		if err != nil {
			return err
		}
		return in.Reply(ctx, weft.Bytes(payload))
	}))
	return node
}

func TestVerbsNodeHasAThousandEndpoints(t *testing.T) {
	const count = 1000
	r := inVM(t)
	r.OK(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 16}))
	// The guest takes long to find a caller's user among many sockets.
	cfg := weft.Config{Rails: 1, RailTimeout: time.Minute, Insecure: true}
	x, y := r.Open(cfg), echoServer(r, cfg)
	before := rig.OpenFiles()
	endpoints := connectMany(r, x, y, count)
	if opened := rig.OpenFiles() - before; opened > 2*count+50 {
		r.Errorf("%d endpoints have %d descriptors", 2*count, opened)
	}
	echoAll(r, endpoints, 8)
	echoAll(r, endpoints, 5000) // Each would like a slab, and the packets outnumber the receive buffers.
	const own, shared = 16 << 10, (64 + 16 + 1) << 20
	if pinned := pinnedBytes(r); pinned > 2*(count*own+shared) {
		r.Errorf("the two nodes lock %d bytes", pinned)
	}
	r.Eventually("the idle endpoints give their slabs back", func() bool {
		return pinnedBytes(r) <= 2*(count*own+18<<20)
	})
	t.Logf("an idle endpoint locks %d bytes, with its share of the node's", pinnedBytes(r)/(2*count))
	for _, ep := range endpoints {
		requireRails(r, ep, "rxe0")
	}
	r.OK(errors.Join(x.Close(), y.Close()))
	if pinnedBytes(r) != 0 {
		r.Fatalf("%d bytes are still pinned", pinnedBytes(r))
	}
}

// The put leases a bounce buffer, and opens queue pairs that lock memory on a real device.
func TestVerbsIdleEndpointClosesItsFurtherQueuePairs(t *testing.T) {
	r := inVM(t)
	_, y, a, _ := r.Nodes(weft.Config{})
	queuePairs := func() int {
		out, err := exec.Command("rdma", "resource", "show", "qp").Output()
		r.OK(err)
		return strings.Count(string(out), "type RC")
	}
	idle := queuePairs()
	remote := r.Attach(a, r.Region(y, true, rig.Large, rig.AllRights).Key())
	for round := range 2 {
		r.OK(remote.Get(r.Ctx, 0, weft.Bytes(make([]byte, 100))))
		requireCounts(r, a, 0, uint64(round+1))
		if round == 0 {
			if queuePairs() <= idle {
				r.Fatal("the get has opened no queue pair")
			}
			time.Sleep(10 * time.Second)
			r.Eventually("the queue pairs are closed", func() bool { return queuePairs() == idle })
		}
	}
}

func TestVerbsStoppedPeerKeepsNoOtherFromItsBuffers(t *testing.T) {
	r := inVM(t)
	node := r.Open(weft.Config{})
	stopped, child := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
	child.Stop()
	sends := make([]*weft.Request, 20)
	for i := range sends {
		sends[i] = r.StartSend(stopped, 1, i, rig.Eager) // These are more than the peer has buffers for.
	}
	echoAll(r, connectMany(r, node, echoServer(r, weft.Config{}), 3), rig.Eager)
	child.Signal(syscall.SIGCONT)
	for i := range sends {
		r.Recv(stopped, 1, i, rig.Eager)
	}
	r.Wait(sends...)
	requireRails(r, stopped, "rxe0", "rxe1")
}

func TestCardWithNoSharedReceiveQueueWorks(t *testing.T) {
	r := onCard(t, "no-srq")
	x, y := r.Open(weft.Config{}), echoServer(r, weft.Config{})
	endpoints := connectMany(r, x, y, 10)
	r.Is(errors.New(endpoints[0].Path().String()), nil, "no shared receive queue")
	if rails := 2 * 2 * len(endpoints); pinnedBytes(r) > rails*64<<10+4*8<<10 {
		r.Errorf("%d rails lock %d bytes", rails, pinnedBytes(r))
	}
	for _, size := range []int{8, 5000, rig.Eager, rig.Large} {
		echoAll(r, endpoints[:3], size)
	}
	a, b := r.Join(x, y)
	underTraffic(r, y, a, b, func() {})
	requireRails(r, a, "rxe0", "rxe1")
}
