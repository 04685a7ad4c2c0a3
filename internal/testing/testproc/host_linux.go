package testproc

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Host is a network namespace that a test has made. It has no name, so the kernel
// frees it with the last process that holds it, however the test ends.
type Host struct {
	tb        testing.TB
	namespace *os.File
}

const threadNamespace = "/proc/thread-self/ns/net"

// NewHost returns a Host with no interface that is up, or skips the test.
func NewHost(tb testing.TB) *Host {
	tb.Helper()
	defer borrowThread(tb)()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		Skip(tb, "it needs root, to make a network namespace: "+err.Error())
	}
	return threadHost(tb)
}

// threadHost returns the calling thread's namespace, which must be a test's own.
func threadHost(tb testing.TB) *Host {
	tb.Helper()
	namespace, err := os.Open(threadNamespace)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = namespace.Close() })
	return &Host{tb, namespace}
}

// borrowThread lets the caller move its thread to another namespace until restore.
func borrowThread(tb testing.TB) (restore func()) {
	tb.Helper()
	runtime.LockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		tb.Fatal(err)
	}
	return func() {
		defer home.Close()
		// If this fails the thread stays locked, and ends with its goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}
}

// Do calls f on h: the sockets that f itself opens, and the processes that it starts, are there.
func (h *Host) Do(f func()) {
	h.tb.Helper()
	defer borrowThread(h.tb)()
	if err := unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
		h.tb.Fatal(err)
	}
	f()
}

// Start starts a child on h.
func (h *Host) Start(tb testing.TB, s Spec) (c *Child) {
	tb.Helper()
	h.Do(func() { c = Start(tb, s) })
	return c
}

// Run runs a command on h, and returns its output. Spaces separate its arguments.
func (h *Host) Run(command string) string {
	h.tb.Helper()
	return h.run(command)
}

func (h *Host) run(command string, files ...*os.File) string {
	h.tb.Helper()
	argv := strings.Fields(command)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.ExtraFiles = files
	if cmd.Err != nil {
		Skip(h.tb, cmd.Err.Error())
	}
	var out []byte
	var err error
	h.Do(func() { out, err = cmd.CombinedOutput() })
	if err != nil {
		h.tb.Fatalf("%s: %v\n%s", command, err, out)
	}
	return string(out)
}

// Join lays a veth cable from h to other, whose ends both have that name, and
// gives each an IPv4 address. The two share their first 24 bits.
func (h *Host) Join(other *Host, cable, address, otherAddress string) {
	h.tb.Helper()
	h.run("ip link add name "+cable+" type veth peer name "+cable+" netns /proc/self/fd/3", other.namespace)
	for host, address := range map[*Host]string{h: address, other: otherAddress} {
		host.Run("ip address add " + address + "/24 dev " + cable)
		host.Run("ip link set dev " + cable + " up")
	}
}

// Plug lays a veth cable from one of h's bridges to other. That end is named eth, and has an
// IPv4 address whose first 24 bits are its network's. Other's loopback comes up too.
func (h *Host) Plug(other *Host, bridge, address string) {
	h.tb.Helper()
	h.run("ip link add up master "+bridge+" type veth peer name eth netns /proc/self/fd/3", other.namespace)
	other.Run("ip address add " + address + "/24 dev eth")
	other.Run("ip link set dev eth up")
	other.Run("ip link set dev lo up")
}
