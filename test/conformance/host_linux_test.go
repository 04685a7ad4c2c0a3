package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Guarantee 10.
func TestNothingIsLeftBehind(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		scratch := r.TempDir()
		r.OK(r.Open(weft.Config{}).Close()) // the runtime opens its poller once
		files, mappings := rig.OpenFiles(), len(rig.Segments())
		r.Run("use", func(t *testing.T) {
			inner := *r
			r := &inner
			r.T = t
			killed, child := r.Spawn(rig.EchoRole, "TMPDIR="+scratch, "XDG_RUNTIME_DIR="+scratch, "HOME="+scratch)
			r.Echoes(killed, 1, rig.Large)
			// Whatever the child holds is nameless, so the kernel frees it.
			held, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", child.Pid()))
			maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", child.Pid()))
			for _, fd := range held {
				target, _ := os.Readlink(fd)
				maps = append(maps, target...)
			}
			if strings.Contains(string(maps), "/dev/shm") || strings.Contains(string(maps), "memfd:weft") != (r.Path == "shm") {
				r.Fatalf("the child holds:\n%s", maps)
			}
			child.Signal(syscall.SIGKILL)
			r.Fails(&r.StartRecv(killed, rig.AnyTag, 0).Request, weft.ErrPeerLost)
			r.Eventually("a lost peer's mapping is freed without Close", func() bool { return len(rig.Segments()) == mappings })
			r.Talks(r.Pair())
		})
		made, _ := filepath.Glob(scratch + "/*")
		if f, m, s := rig.OpenFiles(), len(rig.Segments()), len(made); f != files || m != mappings || s != 0 {
			r.Fatalf("descriptors went from %d to %d and mappings from %d to %d, and %d files were made",
				files, f, mappings, m, s)
		}
	})
}

// Guarantees 7 and 8: after traffic a node gives its pages back, and then no
// thread of its process runs at all, even with a goroutine waiting.
func TestIdleNodeSleeps(t *testing.T) {
	rig.Slow(t)
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		ep, child := r.Spawn(rig.EchoRole)
		r.Echoes(ep, 1, rig.Large)
		status := fmt.Sprintf("/proc/%d/status", child.Pid())
		r.Eventually("the areas are freed", func() bool { return testproc.Sum(r, status, "RssShmem") <= 128 })
		awaitSleep(r, child)
		r.Echoes(ep, 2, rig.Large)
	})
}

func awaitSleep(r *rig.Rig, child *testproc.Child) {
	r.Helper()
	switches := func() int {
		tasks := fmt.Sprintf("/proc/%d/task/*/status", child.Pid())
		return testproc.Sum(r, tasks, "voluntary_ctxt_switches") + testproc.Sum(r, tasks, "nonvoluntary_ctxt_switches")
	}
	r.Eventually("a second passes in which no thread runs", func() bool {
		before := switches()
		time.Sleep(time.Second)
		return switches() == before
	})
}

const nearAddress = "10.213.0.1"

// It listens, says what the path is, and on its cue starts some sends unless it
// is to be idle. Then it reports how its receive ends.
var watcherRole = rig.Role("watcher", func(args []string) error {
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
		err = ep.StartSend(new(weft.Request), 1, weft.Bytes(make([]byte, rig.Eager)))
	}
	if err == nil {
		_, err = ep.Recv(ctx, 2, weft.Buffer{})
	}
	fmt.Println(errors.Is(err, weft.ErrPeerLost), err)
	return nil
})

// Guarantee 4.
func TestSilentHostIsLost(t *testing.T) {
	rig.Slow(t)
	states := []string{"idle", "sending", "stopped with a full window"}
	if rig.ChosenPath == "" {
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
				env = append(env, "WEFT_SECRET="+rig.Secret, "WEFT_ENCRYPT=1")
			}
			near := nearHost.Start(t, testproc.Spec{Role: watcherRole, Args: []string{state}, Env: env})
			far := farHost.Start(t, testproc.Spec{Role: rig.EchoRole, Args: []string{near.Line()}, Env: env})
			path := near.Line()
			if !strings.HasPrefix(path, cmp.Or(rig.ChosenPath, "tcp")) ||
				!strings.Contains(path, "different network namespaces") {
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
			took := time.Since(cut)
			wrongError := !strings.HasPrefix(outcome, "true") || !strings.Contains(outcome, "host stopped answering")
			if wrongError || took < time.Second || took > 5*time.Second {
				t.Fatalf("after %v, with a timeout of 5s: %s", took, outcome)
			}
		})
	}
}

// Nothing is loaded before the shortage, so this holds what a library remembers too.
func TestShortageAtOpenIsNotRemembered(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	r := rig.New(t, rig.RealPaths()[0])
	cfg := weft.Config{Transports: []string{r.Path}}
	restore := r.Limit(unix.RLIMIT_NOFILE, 3)
	_, err := weft.Open(cfg)
	restore()
	short := errors.Is(err, syscall.EMFILE) || errors.Is(err, weft.ErrLimit)
	if !short || errors.Is(err, errors.ErrUnsupported) {
		t.Fatalf("with no descriptor, Open gave %v", err)
	}

	// There is room for the node, but its transport finds none to spare.
	restore = r.Limit(unix.RLIMIT_AS, testproc.Sum(t, "/proc/self/status", "VmSize")<<10+250<<20)
	node := r.Open(cfg)
	restore()
	a, b := r.Join(node, r.Open(cfg))
	r.Send(a, 1, 1, 100)
	r.Recv(b, 1, 1, 100)
}

// inherited lists the descriptors that a child of this process starts with.
func inherited(ctx context.Context) ([]string, error) {
	out, err := exec.CommandContext(ctx, "ls", "/proc/self/fd").Output()
	return strings.Fields(string(out)), err
}

func TestChildInheritsNoDescriptor(t *testing.T) {
	if !rig.Alone(t) {
		return
	}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		own, err := unix.Open(os.DevNull, unix.O_RDONLY, 0)
		r.OK(err)
		defer func() { _ = unix.Close(own) }()
		before, err := inherited(r.Ctx)
		r.OK(err)
		check := func() error {
			now, err := inherited(r.Ctx)
			if err == nil && !slices.Equal(now, before) {
				err = fmt.Errorf("a child has the descriptors %v, and before Weft ran it had %v", now, before)
			}
			return err
		}

		// Children start all the while, to meet any descriptor whose flag is set late.
		connecting, stop := context.WithCancel(r.Ctx)
		defer stop()
		raced := rig.Async(func() (err error) {
			for err == nil && connecting.Err() == nil {
				err = check()
				time.Sleep(time.Millisecond)
			}
			return err
		})
		owner, peer := r.Open(weft.Config{}), r.Open(weft.Config{})
		region := r.Region(owner, true, rig.OwnedSize, rig.AllRights)
		r.Listen(owner)
		for id := range 4 {
			a, _ := r.Join(peer, owner)
			r.RoundTrips(r.Attach(a, region.Key()), id)
		}
		stop()
		r.OK(<-raced)
		r.OK(check())
	})
}
