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
