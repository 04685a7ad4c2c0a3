package host

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what happens when a peer cannot share memory,
// or corrupts the memory that it shares.

// confinedRole declares an echoing child that gives something up first.
func confinedRole(name string, confine func() error) string {
	return rig.Role(name, func(args []string) error {
		if err := confine(); err != nil {
			return err
		}
		return rig.Play(rig.EchoRole, args)
	})
}

var (
	otherUserRole = confinedRole("other user", func() error { return syscall.Setuid(12345) })
	noMemfdRole   = confinedRole("no memfd", func() error { return rig.Forbid(unix.SYS_MEMFD_CREATE) })
	noPassingRole = confinedRole("no sendmsg", func() error { return rig.Forbid(unix.SYS_SENDMSG) })

	// On its cue it overwrites its own shared segment, again and again.
	scribblerRole = rig.PeerRole("scribbler", func(context.Context, *weft.Endpoint) error {
		testproc.AwaitCue()
		var from, to int64
		if _, err := fmt.Sscanf(rig.Segments()[0], "%x-%x", &from, &to); err != nil {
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

func requireFallback(r *rig.Rig, ep *weft.Endpoint, reason string) {
	r.Helper()
	p := ep.Path()
	if p.Transport != "tcp" || p.PassedOver[0].Name != "shm" || !strings.Contains(p.PassedOver[0].Reason, reason) {
		r.Fatalf("the path is %v, want tcp because of %q", p, reason)
	}
	r.Echoes(ep, 1, 1000)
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
				rig.NeedRoot(t)
			}
			r := rig.New(t, "")
			ep, _ := r.SpawnOn(r.Open(weft.Config{Insecure: true}), testproc.Spec{Role: role})
			requireFallback(r, ep, reason)
		})
	}
}

// Guarantee 10.
func TestScribblerLosesOnlyItsOwnEndpoint(t *testing.T) {
	r := rig.New(t, "shm")
	node := r.Open(weft.Config{})
	other, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
	ep, child := r.SpawnOn(node, testproc.Spec{Role: scribblerRole})
	rx := r.StartRecv(ep, rig.AnyTag, 100)
	child.Cue()
	r.Eventually("the endpoint fails", rx.Done)
	r.Fails(&rx.Request, weft.ErrPeerLost, "corrupt")
	r.Echoes(other, 1, rig.Large)
}
