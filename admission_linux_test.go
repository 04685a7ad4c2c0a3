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
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const nobody = 65534

// userRole becomes the user of its first argument, unless that is empty. It dials its second, and says whether
// the error is ErrCredentials, and what it is. With no second it listens, and says where or why not.
var userRole = func() string {
	roles["user"] = func(args []string) error {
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
	}
	return "user"
}()

// noDiagRole is userRole where sock_diag cannot be used.
var noDiagRole = func() string {
	roles["no sock_diag"] = func(args []string) error {
		err := forbid(unix.SYS_SENDTO)
		if err != nil {
			return err
		}
		return roles[userRole](args)
	}
	return "no sock_diag"
}()

const admittedLine = "false <nil>"

// dialAs returns what userRole says of its dial.
func (r *rig) dialAs(uid int, address string) string {
	r.Helper()
	spec := testproc.Spec{Role: userRole, Args: []string{strconv.Itoa(uid), address}, Env: r.env()}
	return testproc.Start(r, spec).Line()
}

// refusedLine requires a child's line for ErrCredentials, with the cure.
func (r *rig) refusedLine(line, why string) {
	r.Helper()
	r.is(errors.New(line), nil, "true weft: ", "only its own user", why, "WEFT_SECRET", "WEFT_INSECURE=1")
}

func TestNodeWithNoCredentialsAdmitsOnlyItsOwnUser(t *testing.T) {
	needRoot(t)
	r := newRig(t, "")
	server := r.open(weft.Config{})
	l := r.listen(server)
	r.refusedLine(r.dialAs(12345, l.Addr().String()), "user 12345, not 0")
	r.is(r.refusal(server, "credentials"), weft.ErrCredentials, "user 12345")
	if l.Admitted() != 0 {
		t.Fatal("the other user was admitted")
	}
	for _, role := range []string{userRole, noDiagRole} {
		for _, uid := range []int{12345, nobody} {
			address := testproc.Start(t, testproc.Spec{Role: role, Args: []string{strconv.Itoa(uid)}}).Line()
			if line := r.dialAs(uid, address); line != admittedLine {
				t.Errorf("%s: user %d dialled its own listener: %s", role, uid, line)
			}
			r.refusedLine(r.dialAs(54321, address), "user 54321")
			r.refusedLine(r.dialAs(0, address), "user 0")
		}
	}
}

func TestOtherUserGetsInWithInsecureOrTheSecret(t *testing.T) {
	needRoot(t)
	for path, cfg := range map[string]weft.Config{"": {Insecure: true}, encryptedTCP: {}} {
		r := newRig(t, path)
		if line := r.dialAs(12345, r.listen(r.open(cfg)).Addr().String()); line != admittedLine {
			t.Errorf("%q: %s", path, line)
		}
	}
}

// unshared starts a listening userRole under unshare with these arguments, and returns its line.
func (r *rig) unshared(args ...string) string {
	r.Helper()
	out, err := exec.CommandContext(r.ctx, "unshare", append(args, "true")...).CombinedOutput()
	if err != nil {
		testproc.Skip(r, fmt.Sprintf("unshare %s: %v: %s", strings.Join(args, " "), err, out))
	}
	wrapper := append([]string{"unshare"}, args...)
	return testproc.Start(r, testproc.Spec{Role: userRole, Args: []string{""}, Wrapper: wrapper}).Line()
}

func TestUsersOutsideAUserNamespaceAreNotTakenForItsOwn(t *testing.T) {
	needRoot(t)
	r := newRig(t, "")
	const why = "outside this user namespace"
	address := r.unshared("--map-root-user")
	r.refusedLine(r.dialAs(12345, address), why)
	if line := r.dialAs(0, address); line != admittedLine {
		t.Error(line)
	}
	// Here the listener's own id is the one that the kernel gives for all who have none.
	r.refusedLine(r.dialAs(12345, r.unshared(fmt.Sprint("--map-user=", nobody))), why)
}

func TestListenerInAnotherNetworkNamespaceKnowsItsCallers(t *testing.T) {
	r, host := newRig(t, "tcp"), testproc.NewHost(t)
	host.Run("ip link set dev lo up")
	node := r.open(weft.Config{})
	var l *weft.Listener
	host.Do(func() { l = r.listen(node) })
	line := host.Start(t, testproc.Spec{Role: userRole, Args: []string{"", l.Addr().String()}}).Line()
	if line != admittedLine {
		t.Error(line)
	}
}

func TestListenFailsWithTheCureWhereCallersCannotBeKnown(t *testing.T) {
	needRoot(t)
	r := newRig(t, "")
	// The shell runs the child with the kernel's lists of sockets hidden.
	const hide = `mount -t tmpfs none /proc/$$/task && exec "$@"`
	wrapper := []string{"unshare", "--mount", "sh", "-c", hide, "sh"}
	line := testproc.Start(t, testproc.Spec{Role: noDiagRole, Args: []string{""}, Wrapper: wrapper}).Line()
	r.refusedLine(line, "does not say who calls")
}
