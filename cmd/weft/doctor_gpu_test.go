package main

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
)

func TestDoctorTriesEveryPairOfGPUs(t *testing.T) {
	t.Parallel()
	gputest.Need(t)
	if gputest.Real() {
		t.Skip("only the simulated driver has a peer matrix")
	}
	start(t, "WEFT_TEST_PEERS=waw,wwk,www WEFT_TRANSPORTS=shm "+patient+"--json").finds(0,
		"ok gpu-peers GPU 0|GPU 1, GPU 2", "note gpu-peers GPU 1|GPU 0 cannot be reached",
		"warning gpu-peers GPU 2|wrong bytes from GPU 1", "ok gpu-transfer shm, GPU 1|between GPU 1 and",
		"ok gpu-transfer shm, GPU 2")
}
