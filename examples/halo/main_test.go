package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
)

const asCommand = "HALO_TEST_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	defer gputest.Install()()
	m.Run()
}

func TestGPUHaloEqualsTheCPUsResult(t *testing.T) {
	gputest.Need(t)

	for _, args := range []string{"-rows 5 -width 37 -steps 50", "-rows 3 -width 16384 -steps 20"} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], strings.Fields(args)...)
		cmd.Env = append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0")
		if out, err := cmd.CombinedOutput(); err != nil || strings.Count(string(out), "equal to the CPU's") != 2 {
			t.Fatalf("%s: %v\n%s", args, err, out)
		}
	}
}
