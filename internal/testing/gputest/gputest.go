// Package gputest gives tests a GPU: the real one if WEFT_TEST_GPU is set, and
// else a simulated driver, which it compiles.
package gputest

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

//go:embed testdata/libcuda.c
var driver []byte

// SlowAdd is the PTX of the kernel slow_add.
//
//go:embed slow_add.ptx
var SlowAdd string

// Real reports whether the tests run on a real GPU.
func Real() bool { return os.Getenv("WEFT_TEST_GPU") != "" }

var missing error

// Install gives this process and its children the driver, until remove is
// called. Call it in TestMain. WEFT_TEST_LIBCUDA names one that is compiled already.
func Install() (remove func()) {
	if Real() || os.Getenv("WEFT_TEST_LIBCUDA") != "" {
		_ = os.Setenv("WEFT_LIBCUDA", os.Getenv("WEFT_TEST_LIBCUDA")) // the name is valid
		return func() {}
	}
	dir, err := os.MkdirTemp("", "weft-gpu")
	missing = err
	if err != nil {
		return func() {}
	}
	library := filepath.Join(dir, "libcuda.so")
	cc := exec.Command("cc", "-shared", "-fPIC", "-O1", "-pthread", "-ffp-contract=off", "-o", library, "-x", "c", "-")
	cc.Stdin = bytes.NewReader(driver)
	if out, err := cc.CombinedOutput(); err != nil {
		missing = fmt.Errorf("the simulated driver needs a C compiler and Linux: %w\n%s", err, out)
	}
	_ = os.Setenv("WEFT_LIBCUDA", library) // the name is valid
	return func() { _ = os.RemoveAll(dir) }
}

// Need skips a test that can have no driver, and fails it if a real one was asked for.
func Need(tb testing.TB) {
	tb.Helper()
	err := missing
	if err == nil {
		err = libcuda.Load()
	}
	if err != nil && Real() {
		tb.Fatal(err)
	} else if err != nil {
		testproc.Skip(tb, err.Error())
	}
}

// InOwnProcess runs the calling test again in a process whose driver starts with that setting, and there calls test.
func InOwnProcess(t *testing.T, setting string, test func()) {
	t.Helper()
	Need(t)
	name, value, _ := strings.Cut(setting, "=")
	if os.Getenv(name) == value {
		test()
		return
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	child := exec.CommandContext(t.Context(), self, "-test.run=^"+t.Name()+"$", "-test.v", "-test.timeout=2m")
	child.Env = append(os.Environ(), setting, "CUDA_CACHE_DISABLE=1", "WEFT_TEST_LIBCUDA="+os.Getenv("WEFT_LIBCUDA"))
	out, err := child.CombinedOutput()
	if err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Fatalf("%v\n%s", err, out)
	}
}
