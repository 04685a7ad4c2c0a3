package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
)

const asCommand = "KVCACHE_TEST_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	defer gputest.Install()()
	m.Run()
}

func handsOver(t *testing.T, flags string) {
	for _, transports := range []string{"", "tcp"} {
		for _, shape := range []string{" -layers 1 -pages 1", " -layers 5 -pages 13"} {
			cmd := exec.CommandContext(t.Context(), os.Args[0], strings.Fields(flags+shape)...)
			cmd.Env = append(os.Environ(), asCommand+"=1", "WEFT_TRANSPORTS="+transports, "GORACE=atexit_sleep_ms=0")
			out, err := cmd.CombinedOutput()
			if err != nil || strings.Count(string(out), "verified") != int(sequences) {
				t.Fatalf("%s over %q: %v\n%s", flags+shape, transports, err, out)
			}
			t.Logf("%s", out)
		}
	}
}

func TestHostPagesArrive(t *testing.T) { handsOver(t, "") }

func TestGPUPagesArrive(t *testing.T) {
	gputest.Need(t)
	handsOver(t, "-gpu")
}

// The two simulated GPUs have no peer access, so the pages go through the host only if the ranks differ in theirs.
func TestGPUEachRankTakesItsOwn(t *testing.T) {
	gputest.Need(t)
	if gputest.Real() {
		t.Skip("only the simulated driver has a peer matrix")
	}
	for matrix, want := range map[string]bool{"w": false, "wa,aw": true} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-gpu", "-layers", "2", "-pages", "4")
		cmd.Env = append(os.Environ(), asCommand+"=1", "WEFT_TEST_PEERS="+matrix, "GORACE=atexit_sleep_ms=0")
		out, err := cmd.CombinedOutput()
		if err != nil || strings.Contains(string(out), "GPU transfers: 0 direct") != want {
			t.Errorf("with the GPUs %s: %v\n%s", matrix, err, out)
		}
	}
}
