package weft_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests change what belongs to the whole process, so each runs in a process of its own.

// alone runs the test again in a new process, and reports whether this is that process.
func alone(t *testing.T) bool {
	t.Helper()
	const variable = "WEFT_TEST_ALONE"
	if os.Getenv(variable) != "" {
		return true
	}
	if os.Getenv("WEFT_TEST_EMULATOR") != "" {
		t.Skip("an emulator has limits and descriptors of its own")
	}
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run", "^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"=1", "GORACE=atexit_sleep_ms=0")
	out, err := child.CombinedOutput()
	switch {
	case err != nil:
		t.Fatalf("%v\n%s", err, out)
	case !strings.Contains(string(out), "--- PASS: "+t.Name()):
		t.Skip(string(out))
	}
	return false
}

// limit lowers a soft limit until the test ends, or restore is called.
func (r *rig) limit(resource, value int) (restore func()) {
	r.Helper()
	var old unix.Rlimit
	r.ok(unix.Getrlimit(resource, &old))
	r.ok(unix.Setrlimit(resource, &unix.Rlimit{Cur: uint64(value), Max: old.Max}))
	restore = func() { r.ok(unix.Setrlimit(resource, &old)) }
	r.Cleanup(restore)
	return restore
}

// programStillWorks has the program open files, and the Go runtime grow its heap and start threads.
func (r *rig) programStillWorks() {
	r.Helper()
	for range 16 {
		file, err := os.Open(os.DevNull)
		r.ok(err)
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

// served requires that a region is not mapped for that reason, and works all the same.
func (r *rig) served(remote *weft.Remote, reason string) {
	r.Helper()
	if mapped, why := remote.Mapped(); mapped || !strings.Contains(why, reason) {
		r.Fatalf("mapped is %v because of %q, want false because of %q", mapped, why, reason)
	}
	got := make([]byte, 8)
	r.ok(remote.Put(r.ctx, 0, weft.Bytes(payload(1, 8))))
	r.ok(remote.Flush(r.ctx))
	r.ok(remote.Get(r.ctx, 0, weft.Bytes(got)))
	r.same("what was put and got", got, payload(1, 8))
}

// allocateAll allocates regions until that fails for the limit named.
func (r *rig) allocateAll(node *weft.Node, size int, limit string) {
	r.Helper()
	for range 1 << 17 {
		region, err := node.Allocate(size, allRights)
		if err != nil {
			r.is(err, weft.ErrLimit, limit)
			return
		}
		r.Cleanup(func() { _ = region.Close() })
	}
	r.Fatal("no allocation was refused")
}

// passesOverSharedMemory requires that two new nodes connect by TCP, for that reason.
func (r *rig) passesOverSharedMemory(reason string) {
	r.Helper()
	r.use("")
	a, b := r.pair()
	if p := a.Path(); p.Transport != "tcp" || !strings.Contains(p.PassedOver[0].Reason, reason) {
		r.Fatalf("the path is %v, want tcp because of %q", p, reason)
	}
	r.send(a, 1, 1, 100)
	r.recv(b, 1, 1, 100)
}

func TestRegionsLeaveDescriptorsToSpare(t *testing.T) {
	if !alone(t) {
		return
	}
	r := newRig(t, "shm")
	const most = 256
	r.limit(unix.RLIMIT_NOFILE, most)
	owner, peer := r.open(weft.Config{}), r.open(weft.Config{})
	var regions []*weft.Region
	for range 2 * most {
		regions = append(regions, r.region(owner, true, 8, allRights))
	}
	r.programStillWorks()

	ep, _ := r.join(peer, owner)
	if mapped, why := r.attach(ep, regions[0].Key()).Mapped(); !mapped {
		t.Fatalf("the first region is not mapped: %s", why)
	}
	r.served(r.attach(ep, regions[len(regions)-1].Key()), "RLIMIT_NOFILE")
}

func TestRegionsLeaveAddressSpaceToSpare(t *testing.T) {
	if !alone(t) {
		return
	}
	r := newRig(t, "shm")
	owner := r.open(weft.Config{})
	ep, _ := r.join(r.open(weft.Config{}), owner)
	used := testproc.Sum(t, "/proc/self/status", "VmSize") << 10
	if used > 1<<40 {
		t.Skip("the process has reserved too much to be given a tight limit")
	}
	region := r.region(owner, true, 64<<20, allRights)
	r.limit(unix.RLIMIT_AS, used+used/2+2<<30)

	remote := r.attachUntilServed(ep, region, 1<<10)
	r.served(remote, "RLIMIT_AS")
	r.allocateAll(owner, 64<<20, "RLIMIT_AS")
	r.allocateAll(owner, 1<<20, "RLIMIT_AS")
	r.passesOverSharedMemory("RLIMIT_AS")
	r.programStillWorks()
}

// attachUntilServed attaches a region up to most times, and returns the first that is not mapped.
func (r *rig) attachUntilServed(ep *weft.Endpoint, region *weft.Region, most int) *weft.Remote {
	r.Helper()
	for i := range most {
		remote := r.attach(ep, region.Key())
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
func (r *rig) maxMappings() int {
	r.Helper()
	text, err := os.ReadFile("/proc/sys/vm/max_map_count")
	r.ok(err)
	most, err := strconv.Atoi(strings.TrimSpace(string(text)))
	r.ok(err)
	if most > 1<<17 {
		r.Skipf("vm.max_map_count is %d, which takes too long to fill", most)
	}
	return most
}

// The kernel merges private regions that lie side by side, and splits them again when one between them closes.
func TestClosedRegionsLeaveMappingsToSpare(t *testing.T) {
	slow(t)
	if !alone(t) {
		return
	}
	r := newRig(t, "tcp")
	node := r.open(weft.Config{})
	most := r.maxMappings()
	var regions []*weft.Region
	for range 2 * most {
		region, err := node.Allocate(8, allRights)
		if err != nil {
			r.is(err, weft.ErrLimit, "vm.max_map_count")
			break
		}
		regions = append(regions, region)
	}
	for i := 0; i < len(regions); i += 2 {
		r.ok(regions[i].Close())
	}
	maps, err := os.ReadFile("/proc/self/maps")
	r.ok(err)
	if used := strings.Count(string(maps), "\n"); used > most-most/16 {
		t.Errorf("the process has %d mappings, and its limit is %d", used, most)
	}
	for i := 1; i < len(regions); i += 2 {
		r.ok(regions[i].Close())
	}
}

// The limit is the host's own, and the program has used most of it.
func TestRegionsLeaveMappingsToSpare(t *testing.T) {
	if !alone(t) {
		return
	}
	r := newRig(t, "shm")
	most := r.maxMappings()
	owner := r.open(weft.Config{})
	ep, _ := r.join(r.open(weft.Config{}), owner)
	region := r.region(owner, true, 8, allRights)

	// Each page whose rights differ from its neighbours' is a mapping.
	page := os.Getpagesize()
	own, err := unix.Mmap(-1, 0, most*2/3*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.ok(err)
	for at := 0; at < len(own); at += 2 * page {
		r.ok(unix.Mprotect(own[at:at+page], unix.PROT_READ))
	}

	r.served(r.attachUntilServed(ep, region, most/3), "vm.max_map_count")
	// The kernel merges private regions that lie side by side, so the program takes the rest.
	for range most/8 + most/32 {
		_, err := unix.Mmap(-1, 0, page, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
		r.ok(err)
	}
	r.allocateAll(owner, 8, "vm.max_map_count")
	r.passesOverSharedMemory("vm.max_map_count")
	r.programStillWorks()
}

// Nothing is loaded before the shortage, so this holds what a library remembers too.
func TestShortageAtOpenIsNotRemembered(t *testing.T) {
	if !alone(t) {
		return
	}
	r := newRig(t, realPaths()[0])
	cfg := weft.Config{Transports: []string{r.path}}
	restore := r.limit(unix.RLIMIT_NOFILE, 3)
	_, err := weft.Open(cfg)
	restore()
	short := errors.Is(err, syscall.EMFILE) || errors.Is(err, weft.ErrLimit)
	if !short || errors.Is(err, errors.ErrUnsupported) {
		t.Fatalf("with no descriptor, Open gave %v", err)
	}

	// There is room for the node, but its transport finds none to spare.
	restore = r.limit(unix.RLIMIT_AS, testproc.Sum(t, "/proc/self/status", "VmSize")<<10+250<<20)
	node := r.open(cfg)
	restore()
	a, b := r.join(node, r.open(cfg))
	r.send(a, 1, 1, 100)
	r.recv(b, 1, 1, 100)
}

// inherited lists the descriptors that a child of this process starts with.
func inherited(ctx context.Context) ([]string, error) {
	out, err := exec.CommandContext(ctx, "ls", "/proc/self/fd").Output()
	return strings.Fields(string(out)), err
}

func TestChildInheritsNoDescriptor(t *testing.T) {
	if !alone(t) {
		return
	}
	onPaths(t, realPaths(), func(r *rig) {
		own, err := unix.Open(os.DevNull, unix.O_RDONLY, 0)
		r.ok(err)
		defer func() { _ = unix.Close(own) }()
		before, err := inherited(r.ctx)
		r.ok(err)
		check := func() error {
			now, err := inherited(r.ctx)
			if err == nil && !slices.Equal(now, before) {
				err = fmt.Errorf("a child has the descriptors %v, and before Weft ran it had %v", now, before)
			}
			return err
		}

		// Children start all the while, to meet any descriptor whose flag is set late.
		connecting, stop := context.WithCancel(r.ctx)
		defer stop()
		raced := async(func() (err error) {
			for err == nil && connecting.Err() == nil {
				err = check()
				time.Sleep(time.Millisecond)
			}
			return err
		})
		owner, peer := r.open(weft.Config{}), r.open(weft.Config{})
		region := r.region(owner, true, ownedSize, allRights)
		r.listen(owner)
		for id := range 4 {
			a, _ := r.join(peer, owner)
			r.roundTrips(r.attach(a, region.Key()), id)
		}
		stop()
		r.ok(<-raced)
		r.ok(check())
	})
}
