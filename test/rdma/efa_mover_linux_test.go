package rdma

import (
	"context"
	"encoding/hex"
	"fmt"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what keeps large transfers safe from the faults of EFA's provider, and of peers.

// withVersion returns the environment of a process whose provider has that version.
func withVersion(major, minor, revision int) []string {
	return []string{fmt.Sprint("WEFT_TEST_EFA_VERSION=", (100*major+minor)<<16|10*revision)}
}

func TestEFACopiesLargeMessagesWithAnOldProvider(t *testing.T) {
	r := onEFA(t)
	node := r.Open(weft.Config{})
	old, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole, Env: withVersion(2, 3, 0)})
	r.Echoes(old, 1, rig.Large)
	requireCounts(r.Rig, old, 0, 0, "before libfabric 2.3.1")
	mended, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole, Env: withVersion(2, 3, 1)})
	r.Echoes(mended, 1, rig.Large)
	requireCounts(r.Rig, mended, 2, 0)
}

// readOnlyOwnerRole sends the key of a region that peers may only read, and then echoes.
var readOnlyOwnerRole = rig.Role("efa-read-only-owner", func(args []string) error {
	return rig.DialAndPlay(args[0], func(ctx context.Context, node *weft.Node, ep *weft.Endpoint) error {
		region, err := node.Register(weft.Bytes(rig.Payload(1, rig.Large)), weft.CanRead)
		if err != nil {
			return err
		}
		fmt.Println(hex.EncodeToString(region.Key()))
		return rig.Echo(ctx, ep)
	})
})

func TestEFAServesAReadOnlyRegionIfItsProviderIgnoresRights(t *testing.T) {
	r := onEFA(t)
	node := r.Open(weft.Config{})
	for minor, native := range map[int]uint64{4: 0, 5: 1} {
		ep, owner := r.SpawnOn(node, testproc.Spec{Role: readOnlyOwnerRole, Env: withVersion(2, minor, 0)})
		key, err := hex.DecodeString(owner.Line())
		r.OK(err)
		got := make([]byte, rig.Large)
		r.OK(r.Attach(ep, key).Get(r.Ctx, 0, weft.Bytes(got)))
		r.Same("a get", got, rig.Payload(1, rig.Large))
		requireCounts(r.Rig, ep, 0, native)
	}
}

// The library aborts on an emulated access of this side's, and the owner's provider could crash on one to it.
func TestEFAServesWhatEitherDeviceWouldEmulate(t *testing.T) {
	const reads, writes = 1, 2
	for _, c := range []struct{ mine, owners, native int }{
		{0, reads | writes, 0}, {reads | writes, 0, 0}, {reads, reads | writes, 1}, {reads | writes, reads, 1},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			r := onEFA(t)
			r.set(efaDeviceRDMA, c.mine)
			env := []string{fmt.Sprint("WEFT_TEST_EFA_RDMA=", c.owners)}
			ep, owner := r.SpawnOn(r.Open(weft.Config{}), testproc.Spec{Role: ownerRole, Env: env})
			key, err := hex.DecodeString(owner.Line())
			r.OK(err)
			remote, got := r.Attach(ep, key), make([]byte, rig.Large)
			r.OK(remote.Put(r.Ctx, 0, weft.Bytes(rig.Payload(1, rig.Large))))
			r.OK(remote.Flush(r.Ctx))
			r.OK(remote.Get(r.Ctx, 0, weft.Bytes(got)))
			r.Same("a get", got, rig.Payload(1, rig.Large))
			r.Echoes(ep, 1, rig.Large)
			requireCounts(r.Rig, ep, 2, uint64(c.native), "EFA device")
			granted := []weft.Rights{0, weft.CanRead, 0, weft.CanRead | weft.CanWrite}[c.owners]
			if rights, why := remote.Native(); rights != granted {
				r.Errorf("the owner's device has the rights %v, because %q", rights, why)
			}
		})
	}
}

// onePutRole puts once into the region with that key, and then echoes.
var onePutRole = rig.Role("efa-one-put", func(args []string) error {
	return rig.DialAndPlay(args[0], func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error {
		key, _ := hex.DecodeString(args[1])
		remote, err := ep.Attach(ctx, key)
		if err != nil {
			return err
		}
		if err := remote.Put(ctx, 0, weft.Bytes(make([]byte, rig.Large))); err != nil {
			return err
		}
		fmt.Println(ep.Stats().RDMA.Native)
		return rig.Echo(ctx, ep)
	})
})

func TestEFAClosesItsEndpointWhenAWriterIsLost(t *testing.T) {
	r := onEFA(t)
	node := r.Open(weft.Config{Devices: efaDevices(3)})
	key := hex.EncodeToString(r.Region(node, false, rig.Large, rig.AllRights).Key())
	bystander, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole}) // It keeps the device and its domain open.
	_, writer := r.SpawnOn(node, testproc.Spec{Role: onePutRole, Args: []string{key}})
	if native := writer.Line(); native != "1" {
		r.Fatalf("%s puts were native", native)
	}
	before := r.get(efaClosed)
	writer.Signal(syscall.SIGKILL)
	r.Eventually("an endpoint has been closed", func() bool {
		r.Echoes(bystander, 1, rig.Large) // An endpoint that is in use is not closed for being idle.
		return r.get(efaClosed) > before
	})
}

func TestEFAKeepsItsEndpointWhenAWriterClosesInOrder(t *testing.T) {
	r := onEFA(t)
	node := r.Open(weft.Config{Devices: efaDevices(3)})
	bystander, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
	r.Echoes(bystander, 1, rig.Large)
	key := hex.EncodeToString(r.Region(node, false, rig.Large, rig.AllRights).Key())
	ep, writer := r.SpawnOn(node, testproc.Spec{Role: onePutRole, Args: []string{key}})
	if native := writer.Line(); native != "1" {
		r.Fatalf("%s puts were native", native)
	}
	before := r.get(efaClosed)
	r.OK(ep.Close())
	r.Echoes(bystander, 2, rig.Large)
	if n := r.get(efaClosed) - before; n != 0 {
		r.Fatalf("%d endpoints were closed", n)
	}
}

func TestEFAStagesGPUMemoryIfItsProviderWouldCallCUDA(t *testing.T) {
	const size = 300 << 10
	e := onEFA(t)
	e.library.Find("efa_need_cuda").Call(1)
	e.Cleanup(func() { e.library.Find("efa_need_cuda").Call(0) })
	rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		out, in, target := r.Block("device", size), r.Block("device", size), r.Block("device", size)
		_, remote := r.Expose(d.Y, target.Buffer, d.A)
		r.OK(remote.Put(r.Ctx, 0, out.Set(rig.Payload(1, size))))
		r.OK(remote.Flush(r.Ctx))
		target.Holds(rig.Payload(1, size), "a put")
		r.Carry(d, out.Set(rig.Payload(2, size)), in.Buffer)
		in.Holds(rig.Payload(2, size), "a message")
		if stats := d.A.Stats().GPU; stats.Direct != 0 {
			r.Fatalf("the stats are %+v", stats)
		}
	})(e.Rig)
}
