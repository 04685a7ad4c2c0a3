package main

import (
	"context"
	"os"
	"os/exec"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestMain(m *testing.M) {
	if os.Getenv("PMI_RANK") != "" && os.Getenv("WEFT_TEST_SHMEM") != "" {
		main()
		return
	}
	m.Run()
}

func Example() {
	main()
	// Output: 1 ranks: the total is 1000
}

func TestUnderMPICH(t *testing.T) {
	for _, path := range []string{"shm,tcp", "tcp"} {
		ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
		defer cancel()
		args := []string{"-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "5", os.Args[0]}
		cmd := exec.CommandContext(ctx, "mpiexec.hydra", args...)
		if cmd.Err != nil {
			testproc.Skip(t, cmd.Err.Error())
		}
		cmd.Env = append(os.Environ(), "WEFT_TEST_SHMEM=1", "WEFT_TRANSPORTS="+path)
		if out, err := cmd.CombinedOutput(); err != nil || string(out) != "5 ranks: the total is 15000\n" {
			t.Errorf("over %s it printed %q, and ended with %v", path, out, err)
		}
	}
}
