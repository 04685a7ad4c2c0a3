package host

import (
	"context"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// programStillWorks has the program open files, and the Go runtime grow its heap and start threads.
func programStillWorks(r *rig.Rig) {
	r.Helper()
	for range 16 {
		file, err := os.Open(os.DevNull)
		r.OK(err)
		defer file.Close()
	}
	heap := make([]byte, 64<<20)
	var locked, ended sync.WaitGroup
	locked.Add(2)
	for range 2 {
		ended.Go(func() {
			runtime.LockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	ended.Wait()
	runtime.KeepAlive(heap)
}

// requireServed requires that a region is not mapped for that reason, and works all the same.
func requireServed(r *rig.Rig, remote *weft.Remote, reason string) {
	r.Helper()
	if mapped, why := remote.Mapped(); mapped || !strings.Contains(why, reason) {
		r.Fatalf("mapped is %v because of %q, want false because of %q", mapped, why, reason)
	}
	got := make([]byte, 8)
	r.OK(remote.Put(r.Ctx, 0, weft.Bytes(rig.Payload(1, 8))))
	r.OK(remote.Flush(r.Ctx))
	r.OK(remote.Get(r.Ctx, 0, weft.Bytes(got)))
	r.Same("what was put and got", got, rig.Payload(1, 8))
}

// allocateAll allocates regions until that fails for the limit named.
func allocateAll(r *rig.Rig, node *weft.Node, size int, limit string) {
	r.Helper()
	for range 1 << 17 {
		region, err := node.Allocate(size, rig.AllRights)
		if err != nil {
			r.Is(err, weft.ErrLimit, limit)
			return
		}
		r.Cleanup(func() { _ = region.Close() })
	}
	r.Fatal("no allocation was refused")
}

// passesOverSharedMemory requires that two new nodes connect by TCP, for that reason.
func passesOverSharedMemory(r *rig.Rig, reason string) {
	r.Helper()
	r.Use("")
	a, b := r.Pair()
	if p := a.Path(); p.Transport != "tcp" || !strings.Contains(p.PassedOver[0].Reason, reason) {
		r.Fatalf("the path is %v, want tcp because of %q", p, reason)
	}
	r.Send(a, 1, 1, 100)
	r.Recv(b, 1, 1, 100)
}

func TestRegionsLeaveDescriptorsToSpare(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	r := rig.New(t, "shm")
	const most = 256
	r.Limit(unix.RLIMIT_NOFILE, most)
	owner, peer := r.Open(weft.Config{}), r.Open(weft.Config{})
	var regions []*weft.Region
	for range 2 * most {
		regions = append(regions, r.Region(owner, true, 8, rig.AllRights))
	}
	programStillWorks(r)

	ep, _ := r.Join(peer, owner)
	if mapped, why := r.Attach(ep, regions[0].Key()).Mapped(); !mapped {
		t.Fatalf("the first region is not mapped: %s", why)
	}
	requireServed(r, r.Attach(ep, regions[len(regions)-1].Key()), "RLIMIT_NOFILE")
}

const (
	stripedEndpoints = 8
	stripedSize      = 8 << 20 // A message of this size is striped however long the round trip is.
)

// A striped sender listens, prints its address, and starts a large send to each of its callers.
var stripedSenderRole = rig.Role("striped sender", func([]string) error {
	_, l, err := rig.ListenAndAnnounce()
	if err != nil {
		return err
	}
	message := weft.Bytes(rig.Payload(1, stripedSize))
	for range stripedEndpoints {
		ep, err := l.Accept(context.Background())
		if err != nil {
			return err
		}
		if err := ep.StartSend(new(weft.Request), 1, message); err != nil {
			return err
		}
	}
	testproc.AwaitCue()
	return nil
})

// The stripes of all the endpoints would fit under the limit, but only by taking most of the reserve.
func TestStripesThatOpenAtOnceLeaveDescriptorsToSpare(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	const most, reserve, stripes = 256, 32, 8
	r := rig.New(t, "tcp")
	sender := testproc.Start(r, testproc.Spec{Role: stripedSenderRole})
	address := sender.Line()
	node := r.Open(weft.Config{Stripes: stripes})
	var endpoints []*weft.Endpoint
	for range stripedEndpoints {
		ep := r.Dial(node, address)
		_, err := ep.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		endpoints = append(endpoints, ep)
	}

	// Stripes leave twice the reserve, so there is room for those of one endpoint.
	r.Limit(unix.RLIMIT_NOFILE, most)
	holdFiles(r, most-rig.OpenFiles()-2*reserve-stripes*3/2)

	// No stripe dials until the sender invites it, so every endpoint finds the same descriptors free.
	sender.Stop()
	var receives []*rig.Receive
	for _, ep := range endpoints {
		receives = append(receives, r.StartRecv(ep, rig.AnyTag, stripedSize))
	}
	sender.Signal(unix.SIGCONT)
	for _, receive := range receives {
		r.Got(receive, 1, stripedSize)
	}

	holdFiles(r, reserve)
	if !slices.ContainsFunc(endpoints, func(ep *weft.Endpoint) bool { return ep.Stats().Stripes.Fallbacks > 0 }) {
		t.Fatal("no message fell back to frames, so nothing is tested")
	}
}

// holdFiles opens n files, which stay open until the test ends.
func holdFiles(r *rig.Rig, n int) {
	r.Helper()
	for i := range n {
		file, err := os.Open(os.DevNull)
		if err != nil {
			r.Fatalf("only %d of %d files could be opened: %v", i, n, err)
		}
		r.Cleanup(func() { _ = file.Close() })
	}
}

func TestRegionsLeaveAddressSpaceToSpare(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	r := rig.New(t, "shm")
	owner := r.Open(weft.Config{})
	ep, _ := r.Join(r.Open(weft.Config{}), owner)
	used := testproc.Sum(t, "/proc/self/status", "VmSize") << 10
	if used > 1<<40 {
		t.Skip("the process has reserved too much to be given a tight limit")
	}
	region := r.Region(owner, true, 64<<20, rig.AllRights)
	r.Limit(unix.RLIMIT_AS, used+used/2+2<<30)

	remote := attachUntilServed(r, ep, region, 1<<10)
	requireServed(r, remote, "RLIMIT_AS")
	allocateAll(r, owner, 64<<20, "RLIMIT_AS")
	allocateAll(r, owner, 1<<20, "RLIMIT_AS")
	passesOverSharedMemory(r, "RLIMIT_AS")
	programStillWorks(r)
}

// attachUntilServed attaches a region up to most times, and returns the first that is not mapped.
func attachUntilServed(r *rig.Rig, ep *weft.Endpoint, region *weft.Region, most int) *weft.Remote {
	r.Helper()
	for i := range most {
		remote := r.Attach(ep, region.Key())
		mapped, why := remote.Mapped()
		if !mapped && i == 0 {
			r.Fatalf("not even the first is mapped: %s", why)
		}
		if !mapped {
			return remote
		}
	}
	r.Fatalf("all %d are mapped", most)
	return nil
}

// maxMappings returns the host's limit, unless that is too high to reach.
func maxMappings(r *rig.Rig) int {
	r.Helper()
	text, err := os.ReadFile("/proc/sys/vm/max_map_count")
	r.OK(err)
	most, err := strconv.Atoi(strings.TrimSpace(string(text)))
	r.OK(err)
	if most > 1<<17 {
		r.Skipf("vm.max_map_count is %d, which takes too long to fill", most)
	}
	return most
}

// The kernel merges private regions that lie side by side, and splits them again when one between them closes.
func TestClosedRegionsLeaveMappingsToSpare(t *testing.T) {
	rig.Slow(t)
	if !rig.Alone(t) {
		return
	}
	r := rig.New(t, "tcp")
	node := r.Open(weft.Config{})
	most := maxMappings(r)
	var regions []*weft.Region
	for range 2 * most {
		region, err := node.Allocate(8, rig.AllRights)
		if err != nil {
			r.Is(err, weft.ErrLimit, "vm.max_map_count")
			break
		}
		regions = append(regions, region)
	}
	for i := 0; i < len(regions); i += 2 {
		r.OK(regions[i].Close())
	}
	maps, err := os.ReadFile("/proc/self/maps")
	r.OK(err)
	if used := strings.Count(string(maps), "\n"); used > most-most/16 {
		t.Errorf("the process has %d mappings, and its limit is %d", used, most)
	}
	for i := 1; i < len(regions); i += 2 {
		r.OK(regions[i].Close())
	}
}

// The limit is the host's own, and the program has used most of it.
func TestRegionsLeaveMappingsToSpare(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	r := rig.New(t, "shm")
	most := maxMappings(r)
	owner := r.Open(weft.Config{})
	ep, _ := r.Join(r.Open(weft.Config{}), owner)
	region := r.Region(owner, true, 8, rig.AllRights)

	// Each page whose rights differ from its neighbours' is a mapping.
	page := os.Getpagesize()
	own, err := unix.Mmap(-1, 0, most*2/3*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.OK(err)
	for at := 0; at < len(own); at += 2 * page {
		r.OK(unix.Mprotect(own[at:at+page], unix.PROT_READ))
	}

	requireServed(r, attachUntilServed(r, ep, region, most/3), "vm.max_map_count")
	// The kernel merges private regions that lie side by side, so the program takes the rest.
	for range most/8 + most/32 {
		_, err := unix.Mmap(-1, 0, page, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
		r.OK(err)
	}
	allocateAll(r, owner, 8, "vm.max_map_count")
	passesOverSharedMemory(r, "vm.max_map_count")
	programStillWorks(r)
}
