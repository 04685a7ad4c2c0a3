//go:build linux && (amd64 || arm64) && !noffi

package ffi

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestStaticProgramGetsAnError(t *testing.T) {
	if testing.Short() || os.Getenv("WEFT_TEST_EMULATOR") != "" {
		t.Skip("it builds a program for the host")
	}
	program := filepath.Join(t.TempDir(), "static")
	const static = "-ldflags=-linkmode external -extldflags -static"
	link := exec.Command("go", "build", "-o", program, static, "./testdata/static")
	link.Env = append(os.Environ(), "CGO_ENABLED=1")
	out, err := link.CombinedOutput()
	if err != nil {
		testproc.Skip(t, "it needs a C compiler and a static C library: "+err.Error()+"\n"+string(out))
	}
	out, err = exec.Command(program).CombinedOutput()
	if err != nil || !strings.Contains(string(out), "linked statically") {
		t.Fatalf("%v\n%s", err, out)
	}
}
