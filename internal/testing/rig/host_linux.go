package rig

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Forbid makes one system call fail in every thread, as a container's seccomp
// profile would.
func Forbid(call uint32) error {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}

// NeedRoot skips a test unless it runs as root.
func NeedRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		testproc.Skip(t, "it needs root")
	}
}

// Segments lists this process's shared mappings.
func Segments() []string {
	maps, _ := os.ReadFile("/proc/self/maps")
	other := func(line string) bool { return !strings.Contains(line, "memfd:weft") }
	return slices.DeleteFunc(strings.Split(string(maps), "\n"), other)
}

// Alone runs the test again in a new process, and reports whether this is that process. It is for tests that
// change or count what belongs to the whole process.
func Alone(t *testing.T) bool {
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

// Limit lowers a soft limit until the test ends, or restore is called.
func (r *Rig) Limit(resource, value int) (restore func()) {
	r.Helper()
	var old unix.Rlimit
	r.OK(unix.Getrlimit(resource, &old))
	r.OK(unix.Setrlimit(resource, &unix.Rlimit{Cur: uint64(value), Max: old.Max}))
	restore = func() { r.OK(unix.Setrlimit(resource, &old)) }
	r.Cleanup(restore)
	return restore
}

// OwnedSize is the size of each of an Owner's regions.
const OwnedSize = Large + 64

// An owner listens, prints its address and the keys of an allocated and a
// registered region, and calls nothing more until its cue. Then it sleeps on the
// first word of each, prints them, and goes back to calling nothing.
var ownerRole = Role("owner", func(args []string) error {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	l, listenErr := node.Listen(args[0])
	allocated, allocateErr := node.Allocate(OwnedSize, AllRights)
	registered, err := node.Register(weft.Bytes(make([]byte, OwnedSize)), AllRights)
	if err := errors.Join(listenErr, allocateErr, err); err != nil {
		return err
	}
	fmt.Printf("%s %x %x\n", l.Addr(), allocated.Key(), registered.Key())
	testproc.AwaitCue()
	for _, region := range []*weft.Region{allocated, registered} {
		fmt.Println(region.WaitUntil(context.Background(), 0, weft.Condition{Is: weft.NotEqual}))
	}
	testproc.AwaitCue()
	return nil
})

// Owner is a child that owns an allocated and a registered region, with this process's endpoint to it and the two
// regions attached.
type Owner struct {
	*testproc.Child
	Address               string
	Endpoint              *weft.Endpoint
	Keys                  [][]byte
	Allocated, Registered *weft.Remote
}

// StartOwner starts an Owner that listens at the address. On its cue it waits until the first word of each region
// in turn is not zero, and prints it.
func (r *Rig) StartOwner(address string) *Owner {
	r.Helper()
	o := &Owner{Child: testproc.Start(r, testproc.Spec{Role: ownerRole, Args: []string{address}, Env: r.Env()})}
	fields := strings.Fields(o.Line())
	o.Address, o.Endpoint = fields[0], r.Dial(r.Open(weft.Config{}), fields[0])
	for _, text := range fields[1:] {
		key, err := hex.DecodeString(text)
		r.OK(err)
		o.Keys = append(o.Keys, key)
	}
	o.Allocated, o.Registered = r.Attach(o.Endpoint, o.Keys[0]), r.Attach(o.Endpoint, o.Keys[1])
	return o
}

// RoundTrips requires that a put, a get and atomic additions work on an Owner's region.
func (r *Rig) RoundTrips(remote *weft.Remote, id int) {
	r.Helper()
	got := make([]byte, Large)
	err := remote.Put(r.Ctx, 64, weft.Bytes(Payload(id, Large)))
	r.OK(errors.Join(err, remote.Flush(r.Ctx), remote.Get(r.Ctx, 64, weft.Bytes(got))))
	r.Same("what was put and got", got, Payload(id, Large))
	first, err1 := remote.FetchAtomic(r.Ctx, 8, weft.Atomic{Op: weft.AtomicAdd, Value: 5})
	second, err2 := remote.FetchAtomic(r.Ctx, 8, weft.Atomic{Op: weft.AtomicAdd})
	r.OK(errors.Join(err1, err2))
	if second != first+5 {
		r.Fatalf("adding 5 to %d gave %d", first, second)
	}
}
