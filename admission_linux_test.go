package weft_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const nobody = 65534

// userRole becomes the user of its first argument, unless that is empty. It dials its second, and says whether
// the error is ErrCredentials, and what it is. With no second it listens, and says where or why not.
var userRole = rig.Role("user", func(args []string) error {
	if args[0] != "" {
		uid, _ := strconv.Atoi(args[0])
		err := syscall.Setuid(uid)
		if err != nil {
			return err
		}
	}
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	if len(args) > 1 {
		_, err = node.Dial(context.Background(), args[1])
		fmt.Println(errors.Is(err, weft.ErrCredentials), err)
		return nil
	}
	l, err := node.Listen("127.0.0.1:0")
	if err != nil {
		fmt.Println(errors.Is(err, weft.ErrCredentials), err)
		return nil
	}
	fmt.Println(l.Addr())
	testproc.AwaitCue()
	return nil
})

// noDiagRole is userRole where sock_diag cannot be used.
var noDiagRole = rig.Role("no sock_diag", func(args []string) error {
	err := rig.Forbid(unix.SYS_SENDTO)
	if err != nil {
		return err
	}
	return rig.Play(userRole, args)
})

const admittedLine = "false <nil>"

// dialAs returns what userRole says of its dial.
func dialAs(r *rig.Rig, uid int, address string) string {
	r.Helper()
	spec := testproc.Spec{Role: userRole, Args: []string{strconv.Itoa(uid), address}, Env: r.Env()}
	return testproc.Start(r, spec).Line()
}

// requireRefusal requires a child's line for ErrCredentials, with the cure.
func requireRefusal(r *rig.Rig, line, why string) {
	r.Helper()
	r.Is(errors.New(line), nil, "true weft: ", "only its own user", why, "WEFT_SECRET", "WEFT_INSECURE=1")
}

func TestNodeWithNoCredentialsAdmitsOnlyItsOwnUser(t *testing.T) {
	rig.NeedRoot(t)
	r := rig.New(t, "")
	server := r.Open(weft.Config{})
	l := r.Listen(server)
	requireRefusal(r, dialAs(r, 12345, l.Addr().String()), "user 12345, not 0")
	r.Is(awaitRefusal(r, server, "credentials"), weft.ErrCredentials, "user 12345")
	if l.Admitted() != 0 {
		t.Fatal("the other user was admitted")
	}
	for _, role := range []string{userRole, noDiagRole} {
		for _, uid := range []int{12345, nobody} {
			address := testproc.Start(t, testproc.Spec{Role: role, Args: []string{strconv.Itoa(uid)}}).Line()
			if line := dialAs(r, uid, address); line != admittedLine {
				t.Errorf("%s: user %d dialled its own listener: %s", role, uid, line)
			}
			requireRefusal(r, dialAs(r, 54321, address), "user 54321")
			requireRefusal(r, dialAs(r, 0, address), "user 0")
		}
	}
}

func TestOtherUserGetsInWithInsecureOrTheSecret(t *testing.T) {
	rig.NeedRoot(t)
	for path, cfg := range map[string]weft.Config{"": {Insecure: true}, rig.EncryptedTCP: {}} {
		r := rig.New(t, path)
		if line := dialAs(r, 12345, r.Listen(r.Open(cfg)).Addr().String()); line != admittedLine {
			t.Errorf("%q: %s", path, line)
		}
	}
}

// unshared starts a listening userRole under unshare with these arguments, and returns its line.
func unshared(r *rig.Rig, args ...string) string {
	r.Helper()
	out, err := exec.CommandContext(r.Ctx, "unshare", append(args, "true")...).CombinedOutput()
	if err != nil {
		testproc.Skip(r, fmt.Sprintf("unshare %s: %v: %s", strings.Join(args, " "), err, out))
	}
	wrapper := append([]string{"unshare"}, args...)
	return testproc.Start(r, testproc.Spec{Role: userRole, Args: []string{""}, Wrapper: wrapper}).Line()
}

func TestUsersOutsideAUserNamespaceAreNotTakenForItsOwn(t *testing.T) {
	rig.NeedRoot(t)
	r := rig.New(t, "")
	const why = "outside this user namespace"
	address := unshared(r, "--map-root-user")
	requireRefusal(r, dialAs(r, 12345, address), why)
	if line := dialAs(r, 0, address); line != admittedLine {
		t.Error(line)
	}
	// Here the listener's own id is the one that the kernel gives for all who have none.
	requireRefusal(r, dialAs(r, 12345, unshared(r, fmt.Sprint("--map-user=", nobody))), why)
}

func TestListenerInAnotherNetworkNamespaceKnowsItsCallers(t *testing.T) {
	r, host := rig.New(t, "tcp"), testproc.NewHost(t)
	host.Run("ip link set dev lo up")
	node := r.Open(weft.Config{})
	var l *weft.Listener
	host.Do(func() { l = r.Listen(node) })
	line := host.Start(t, testproc.Spec{Role: userRole, Args: []string{"", l.Addr().String()}}).Line()
	if line != admittedLine {
		t.Error(line)
	}
}

func TestListenFailsWithTheCureWhereCallersCannotBeKnown(t *testing.T) {
	rig.NeedRoot(t)
	r := rig.New(t, "")
	// The shell runs the child with the kernel's lists of sockets hidden.
	const hide = `mount -t tmpfs none /proc/$$/task && exec "$@"`
	wrapper := []string{"unshare", "--mount", "sh", "-c", hide, "sh"}
	line := testproc.Start(t, testproc.Spec{Role: noDiagRole, Args: []string{""}, Wrapper: wrapper}).Line()
	requireRefusal(r, line, "does not say who calls")
}
