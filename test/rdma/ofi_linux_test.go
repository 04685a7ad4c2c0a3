package rdma

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what the transport over libfabric does on any provider that has reads and writes.

func overOFI(t *testing.T) *rig.Rig {
	t.Helper()
	if rig.ChosenPath != "ofi" {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
	return rig.New(t, "ofi")
}

// overflowing is more than the sockets of a provider over TCP hold, so a transfer to a stopped peer stays half done.
const overflowing = 32 << 20

func TestOFIMovesLargeMessagesWithoutCopies(t *testing.T) {
	r := overOFI(t)
	a, b := r.Pair()
	for id, size := range []int{rig.Eager + 1, 9 << 20, 33<<20 + 5} {
		send := r.StartSend(a, 1, id, size)
		r.Recv(b, 1, id, size)
		r.Wait(send)
	}
	requireCounts(r, a, 3, 0)
	requireCounts(r, b, 3, 0)

	want, got := rig.Payload(3, 3*rig.Eager), make([]byte, 3*rig.Eager)
	r.Pass(a, b, weft.Vector(want[:9], want[9:]), weft.Bytes(got))
	r.Same("what a Vector sent", got, want)
	requireCounts(r, b, 3, 0, "the peer sent frames")
	r.Pass(a, b, weft.Bytes(rig.Payload(4, len(got))), weft.Bytes(got))
	r.Same("the next message", got, rig.Payload(4, len(got)))
	requireCounts(r, b, 4, 0)
}

func TestOFIPutsAndGetsNatively(t *testing.T) {
	r := overOFI(t)
	o := r.StartOwner("127.0.0.1:0")
	r.RoundTrips(o.Allocated, 1)
	r.RoundTrips(o.Registered, 2)
	var out, in []weft.Block
	got := make([]byte, 100*5000)
	for i := range 100 {
		out = append(out, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(rig.Payload(i, 5000))})
		in = append(in, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(got[i*5000:][:5000])})
	}
	r.OK(errors.Join(o.Allocated.PutBatch(r.Ctx, out), o.Endpoint.Fence(r.Ctx), o.Allocated.GetBatch(r.Ctx, in)))
	for i := range 100 {
		r.Same("a block", got[i*5000:][:5000], rig.Payload(i, 5000))
	}
	if o.Endpoint.Stats().RDMA.Copies == 0 {
		requireCounts(r, o.Endpoint, 0, 6)
	} else {
		requireCounts(r, o.Endpoint, 0, 3, "before libfabric 1.18")
	}
}

// ownerRole sends the key of a large region, and then echoes.
var ownerRole = rig.Role("ofi-owner", func(args []string) error {
	return rig.DialAndPlay(args[0], func(ctx context.Context, node *weft.Node, ep *weft.Endpoint) error {
		region, err := node.Register(weft.Bytes(make([]byte, overflowing)), rig.AllRights)
		if err != nil {
			return err
		}
		fmt.Println(hex.EncodeToString(region.Key()))
		return rig.Echo(ctx, ep)
	})
})

func TestOFITakesAPutBackFromAStoppedPeer(t *testing.T) {
	r := overOFI(t)
	node := r.Open(weft.Config{})
	ep, owner := r.SpawnOn(node, testproc.Spec{Role: ownerRole})
	key, err := hex.DecodeString(owner.Line())
	r.OK(err)
	remote, source := r.Attach(ep, key), bytes.Repeat([]byte{1}, overflowing)
	bystander, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
	r.Echoes(bystander, 1, rig.Large)
	r.OK(remote.Put(r.Ctx, 0, weft.Bytes(source)))
	requireCounts(r, ep, 0, 1)

	owner.Stop()
	var put weft.Request
	r.OK(remote.StartPut(&put, 0, weft.Bytes(source)))
	r.StillPending(&put)
	put.Cancel()
	r.Fails(&put, weft.ErrMayHaveTakenEffect)
	copy(source, bytes.Repeat([]byte{0xee}, overflowing))
	const every = 256 << 10
	for at := 0; at < overflowing; at += every {
		r.OK(remote.Put(r.Ctx, at, rig.Word(2)))
	}
	r.Echoes(bystander, 2, rig.Large)
	if got := bystander.Stats().RDMA; got.ZeroCopy != 4 || got.RailsLost != 0 {
		r.Errorf("another endpoint has the stats %+v", got)
	}

	owner.Signal(syscall.SIGCONT)
	r.OK(remote.Flush(r.Ctx))
	time.Sleep(rig.Moment)
	got := make([]byte, overflowing)
	r.OK(remote.Get(r.Ctx, 0, weft.Bytes(got)))
	if at := bytes.IndexByte(got, 0xee); at >= 0 {
		r.Fatalf("the peer has later contents of the buffer, at %d", at)
	}
	for at := 0; at < overflowing; at += every {
		if got[at] != 2 {
			r.Fatalf("the cancelled put has landed on a later one, at %d", at)
		}
	}
}

// writerRole puts into the region with that key until it is closed.
var writerRole = rig.Role("ofi-writer", func(args []string) error {
	return rig.DialAndPlay(args[0], func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error {
		key, _ := hex.DecodeString(args[1])
		remote, err := ep.Attach(ctx, key)
		source := bytes.Repeat([]byte{1}, overflowing)
		for i := 0; err == nil && i < 10000; i++ {
			if err = remote.Put(ctx, 0, weft.Bytes(source)); i == 0 {
				fmt.Println(ep.Stats().RDMA.Native)
			}
		}
		fmt.Println("refused")
		return rig.Echo(ctx, ep)
	})
})

func TestOFIClosedRegionTakesNoMoreOfAWriteThatHasBegun(t *testing.T) {
	r := overOFI(t)
	memory := make([]byte, overflowing)
	for range 3 {
		node := r.Open(weft.Config{})
		region, err := node.Register(weft.Bytes(memory), rig.AllRights)
		r.OK(err)
		ep, writer := r.SpawnOn(node, testproc.Spec{Role: writerRole, Args: []string{hex.EncodeToString(region.Key())}})
		if native := writer.Line(); native != "1" {
			r.Fatalf("%s puts were native", native)
		}
		time.Sleep(rig.Moment)
		writer.Stop()
		r.OK(region.Close())
		clear(memory)
		writer.Signal(syscall.SIGCONT)
		writer.Line()
		r.Echoes(ep, 1, rig.Large)
		if at := bytes.IndexByte(memory, 1); at >= 0 {
			r.Fatalf("a write landed at %d after Close", at)
		}
	}
}

var environAtStart = strings.Join(os.Environ(), "\n") + "\n"

func TestOFISetsNoVariable(t *testing.T) {
	r := overOFI(t)
	a, b := r.Pair()
	r.Pass(a, b, weft.Bytes(make([]byte, rig.Large)), weft.Bytes(make([]byte, rig.Large)))
	inherited, err := exec.Command("env").Output()
	r.OK(err)
	for line := range strings.Lines(string(inherited)) {
		if strings.HasPrefix(line, "FI_") && !strings.Contains(environAtStart, line) {
			r.Errorf("a child process has %s", line)
		}
	}
}

const manyPeers = 500

// crowdRole opens manyPeers nodes, each of which dials the address and echoes two messages.
var crowdRole = rig.Role("ofi-crowd", func(args []string) error {
	var peers errgroup.Group
	dialling := make(chan struct{}, 4)
	for range manyPeers {
		dialling <- struct{}{}
		peers.Go(func() error {
			return rig.DialAndPlay(args[0], func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error {
				<-dialling
				for _, size := range []int{8, rig.Eager + 1} {
					buf := weft.Bytes(make([]byte, size))
					if _, err := ep.Recv(ctx, 3, buf); err != nil {
						return err
					}
					if err := ep.Send(ctx, 3, buf); err != nil {
						return err
					}
				}
				return nil
			})
		})
	}
	err := peers.Wait()
	testproc.AwaitCue()
	return err
})

func residentBytes(r *rig.Rig) int {
	debug.FreeOSMemory()
	return testproc.Sum(r.T, "/proc/self/status", "RssAnon") << 10
}

// Each peer is a node with endpoints of its own, so this needs a provider whose endpoints are small.
func TestCrowdOverOFITakesUnderAMebibyteAPeer(t *testing.T) {
	r := overOFI(t)
	l, before := r.Listen(r.Open(weft.Config{})), residentBytes(r)
	env := append(r.Env(), "FI_TCP_MAX_RX_SIZE=128") // Each of the crowd's endpoints would otherwise take 17 MiB.
	crowd := testproc.Start(r, testproc.Spec{Role: crowdRole, Args: []string{l.Addr().String()}, Env: env})
	var endpoints []*weft.Endpoint
	for range manyPeers {
		endpoints = append(endpoints, r.Accept(l))
	}
	for i, ep := range endpoints {
		r.Echoes(ep, i, 8)
		r.Echoes(ep, i, rig.Eager+1)
		requireCounts(r, ep, 2, 0)
	}
	each := (residentBytes(r) - before) / manyPeers
	r.Logf("each of %d peers takes %d KiB", manyPeers, each>>10)
	if each >= 1<<20 {
		r.Fail()
	}
	crowd.Cue()
}

// A provider over IP has devices that sysfs does not list.
func TestOFIKnowsItsProvidersDevices(t *testing.T) {
	r := overOFI(t)
	_, err := weft.Open(weft.Config{Devices: []string{"no_such_device"}})
	r.Is(err, errors.ErrUnsupported, "names no device of this host")
	_, listed, _ := strings.Cut(err.Error(), "which has ")
	names, _, _ := strings.Cut(listed, ";")
	last := names[strings.LastIndex(names, " ")+1:]
	r.Open(weft.Config{Devices: []string{last}})
}
