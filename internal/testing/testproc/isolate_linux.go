package testproc

import (
	"bytes"
	"errors"
	"flag"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

const isolatedVariable = "WEFT_TEST_ISOLATED"

// Isolate runs body as a top-level test in a process of its own, so that what
// the process holds is the test's alone. Its network is a new Host, with loopback
// up. It is the first process of a new PID namespace, so its children end with
// it, even those that are stopped.
func Isolate(t *testing.T, body func(here *Host)) {
	t.Helper()
	if os.Getenv(isolatedVariable) == t.Name() && os.Getpid() == 1 {
		here := threadHost(t)
		here.Run("ip link set dev lo up")
		body(here)
		return
	}
	argv := append(self(t), "-test.v", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	cmd := exec.Command(argv[0], argv[1:]...)
	flag.Visit(func(f *flag.Flag) {
		if f.Name == "test.short" || !strings.HasPrefix(f.Name, "test.") {
			cmd.Args = append(cmd.Args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd.Env = append(os.Environ(), isolatedVariable+"="+t.Name(), quickExit)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID,
		Pdeathsig:  syscall.SIGKILL,
	}
	runtime.LockOSThread() // Pdeathsig follows the thread
	defer runtime.UnlockOSThread()
	out, err := cmd.CombinedOutput()
	switch {
	case errors.Is(err, syscall.EPERM):
		Skip(t, "it needs root, to make namespaces")
	case err != nil:
		t.Fatalf("%v\n%s", err, out)
	case !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")):
		Skip(t, string(out))
	}
	t.Logf("\n%s", out)
}
