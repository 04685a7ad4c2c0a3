package weft_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold the guarantees that concern the host: its users, its
// containers, and what a node takes from it.

// confinedRole declares an echoing child that gives something up first.
func confinedRole(name string, confine func() error) string {
	roles[name] = func(args []string) error {
		if err := confine(); err != nil {
			return err
		}
		return roles[echoRole](args)
	}
	return name
}

// forbid makes one system call fail in every thread, as a container's seccomp
// profile would.
func forbid(call uint32) error {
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
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

var (
	otherUserRole = confinedRole("other user", func() error { return syscall.Setuid(12345) })
	noMemfdRole   = confinedRole("no memfd", func() error { return forbid(unix.SYS_MEMFD_CREATE) })
	noPassingRole = confinedRole("no sendmsg", func() error { return forbid(unix.SYS_SENDMSG) })

	// On its cue it overwrites its own shared segment, again and again.
	scribblerRole = peerRole("scribbler", func(context.Context, *weft.Endpoint) error {
		testproc.AwaitCue()
		var from, to int64
		if _, err := fmt.Sscanf(segments()[0], "%x-%x", &from, &to); err != nil {
			return err
		}
		memory, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		noise, rng := make([]byte, to-from), rand.NewChaCha8([32]byte{})
		for range 20 {
			_, _ = rng.Read(noise)
			if _, err := memory.WriteAt(noise, from); err != nil {
				break // its own node has given the segment up
			}
		}
		testproc.AwaitCue()
		return nil
	})
)

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		testproc.Skip(t, "it needs root")
	}
}

// segments lists this process's shared mappings.
func segments() []string {
	maps, _ := os.ReadFile("/proc/self/maps")
	return slices.DeleteFunc(strings.Split(string(maps), "\n"), func(line string) bool { return !strings.Contains(line, "memfd:weft") })
}

func (r *rig) fellBack(ep *weft.Endpoint, reason string) {
	r.Helper()
	if p := ep.Path(); p.Transport != "tcp" || p.PassedOver[0].Name != "shm" || !strings.Contains(p.PassedOver[0].Reason, reason) {
		r.Fatalf("the path is %v, want tcp because of %q", p, reason)
	}
	r.echoes(ep, 1, 1000)
}

// Guarantee 9.
func TestSharedMemoryFallsBackWithItsReason(t *testing.T) {
	for role, reason := range map[string]string{
		otherUserRole: "different users",
		noMemfdRole:   "on the peer, memfd_create: operation not permitted",
		noPassingRole: "the peer says: passing a descriptor: operation not permitted",
	} {
		t.Run(role, func(t *testing.T) {
			if role == otherUserRole {
				needRoot(t)
			}
			r := newRig(t, "")
			ep, _ := r.spawnOn(r.open(weft.Config{Insecure: true}), testproc.Spec{Role: role})
			r.fellBack(ep, reason)
		})
	}
}

// Guarantee 10.
func TestScribblerLosesOnlyItsOwnEndpoint(t *testing.T) {
	r := newRig(t, "shm")
	node := r.open(weft.Config{})
	other, _ := r.spawnOn(node, testproc.Spec{Role: echoRole})
	ep, child := r.spawnOn(node, testproc.Spec{Role: scribblerRole})
	rx := r.startRecv(ep, anyTag, 100)
	child.Cue()
	r.eventually("the endpoint fails", rx.Done)
	r.fails(&rx.Request, weft.ErrPeerLost, "corrupt")
	r.echoes(other, 1, large)
}

// Guarantee 10.
func TestNothingIsLeftBehind(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		scratch := r.TempDir()
		r.ok(r.open(weft.Config{}).Close()) // the runtime opens its poller once
		files, mappings := openFiles(), len(segments())
		r.Run("use", func(t *testing.T) {
			inner := *r
			r := &inner
			r.T = t
			killed, child := r.spawn(echoRole, "TMPDIR="+scratch, "XDG_RUNTIME_DIR="+scratch, "HOME="+scratch)
			r.echoes(killed, 1, large)
			// Whatever the child holds is nameless, so the kernel frees it.
			held, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", child.Pid()))
			maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", child.Pid()))
			for _, fd := range held {
				target, _ := os.Readlink(fd)
				maps = append(maps, target...)
			}
			if strings.Contains(string(maps), "/dev/shm") || strings.Contains(string(maps), "memfd:weft") != (r.path == "shm") {
				r.Fatalf("the child holds:\n%s", maps)
			}
			child.Signal(syscall.SIGKILL)
			r.fails(&r.startRecv(killed, anyTag, 0).Request, weft.ErrPeerLost)
			r.eventually("a lost peer's mapping is freed without Close", func() bool { return len(segments()) == mappings })
			r.talks(r.pair())
		})
		made, _ := filepath.Glob(scratch + "/*")
		if f, m, s := openFiles(), len(segments()), len(made); f != files || m != mappings || s != 0 {
			r.Fatalf("descriptors went from %d to %d and mappings from %d to %d, and %d files were made", files, f, mappings, m, s)
		}
	})
}

// Guarantees 7 and 8: after traffic a node gives its pages back, and then no
// thread of its process runs at all, even with a goroutine waiting.
func TestIdleNodeSleeps(t *testing.T) {
	slow(t)
	for _, path := range realPaths() {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, path)
			ep, child := r.spawn(echoRole)
			r.echoes(ep, 1, large)
			status := fmt.Sprintf("/proc/%d/status", child.Pid())
			r.eventually("the areas are freed", func() bool { return testproc.Sum(r, status, "RssShmem") <= 128 })
			r.awaitSleep(child)
			r.echoes(ep, 2, large)
		})
	}
}

func (r *rig) awaitSleep(child *testproc.Child) {
	r.Helper()
	switches := func() int {
		tasks := fmt.Sprintf("/proc/%d/task/*/status", child.Pid())
		return testproc.Sum(r, tasks, "voluntary_ctxt_switches") + testproc.Sum(r, tasks, "nonvoluntary_ctxt_switches")
	}
	r.eventually("a second passes in which no thread runs", func() bool {
		before := switches()
		time.Sleep(time.Second)
		return switches() == before
	})
}

const nearAddress = "10.213.0.1"

// It listens, says what the path is, and on its cue starts some sends unless it
// is to be idle. Then it reports how its receive ends.
var watcherRole = func() string {
	roles["watcher"] = func(args []string) error {
		ctx := context.Background()
		node, err := weft.Open(weft.Config{Insecure: true})
		if err != nil {
			return err
		}
		l, err := node.Listen(nearAddress + ":0")
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		ep, err := l.Accept(ctx)
		if err != nil {
			return err
		}
		fmt.Println(ep.Path())
		testproc.AwaitCue()
		for n := 0; args[0] != "idle" && n < 120 && err == nil; n++ {
			err = ep.StartSend(new(weft.Request), 1, weft.Bytes(make([]byte, eager)))
		}
		if err == nil {
			_, err = ep.Recv(ctx, 2, weft.Buffer{})
		}
		fmt.Println(errors.Is(err, weft.ErrPeerLost), err)
		return nil
	}
	return "watcher"
}()

// Guarantee 4.
func TestSilentHostIsLost(t *testing.T) {
	slow(t)
	states := []string{"idle", "sending", "stopped with a full window"}
	if chosenPath == "" {
		states = append(states, "sending, encrypted")
	}
	for _, name := range states {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nearHost, farHost := testproc.NewHost(t), testproc.NewHost(t)
			nearHost.Join(farHost, "cable", nearAddress, "10.213.0.2")
			env := []string{"WEFT_PEER_TIMEOUT=5s"}
			state, encrypted := strings.CutSuffix(name, ", encrypted")
			if encrypted {
				env = append(env, "WEFT_SECRET="+testSecret, "WEFT_ENCRYPT=1")
			}
			near := nearHost.Start(t, testproc.Spec{Role: watcherRole, Args: []string{state}, Env: env})
			far := farHost.Start(t, testproc.Spec{Role: echoRole, Args: []string{near.Line()}, Env: env})
			if path := near.Line(); !strings.HasPrefix(path, cmp.Or(chosenPath, "tcp")) || !strings.Contains(path, "different network namespaces") {
				t.Fatalf("the path is %s", path)
			}
			if state != "sending" {
				far.Stop()
				near.Cue()
			}
			if state == "stopped with a full window" {
				time.Sleep(7 * time.Second) // until the kernel's window probes are further apart than the timeout
			}
			// With no address the far host drops everything, and the cable stays up.
			farHost.Run("ip address flush dev cable")
			cut := time.Now()
			if state == "sending" {
				near.Cue()
			}
			outcome := near.Line()
			if took := time.Since(cut); !strings.HasPrefix(outcome, "true") || !strings.Contains(outcome, "host stopped answering") || took < time.Second || took > 5*time.Second {
				t.Fatalf("after %v, with a timeout of 5s: %s", took, outcome)
			}
		})
	}
}
