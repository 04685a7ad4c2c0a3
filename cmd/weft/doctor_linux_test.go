package main

import (
	"bufio"
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

// confined runs the doctor from a script, in which "$@" is its command line.
func confined(t *testing.T, script string) *command {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	args := []string{"-c", script, "bash", os.Args[0], "doctor", "--json", "--timeout", testproc.Patience.String()}
	c := &command{T: t, cmd: exec.CommandContext(ctx, "bash", args...)}
	c.cmd.Env = []string{asCommand + "=1", "GORACE=atexit_sleep_ms=0", "PATH=" + os.Getenv("PATH")}
	c.cmd.Stdout = &c.stdout
	stderr, err := c.cmd.StderrPipe()
	if err = errors.Join(err, c.cmd.Start()); err != nil {
		t.Fatal(err)
	}
	c.stderr = bufio.NewReader(stderr)
	return c
}

func TestDoctorSeesRealLimits(t *testing.T) {
	const script = `ulimit -n 200 -l 64 -f 1 && WEFT_TRANSPORTS=`
	confined(t, script+`shm,tcp exec "$@"`).finds(0,
		"warning open-files|200", "ok locked-memory|64 KiB", "warning shared-memory|ftruncate|ulimit -f",
		"ok default-path : tcp; not shm", "ok order tcp")
	confined(t, script+`shm exec "$@"`).finds(1, "failure paths shm|ftruncate", "skipped peer")
}

func TestVerbsDoctor(t *testing.T) {
	inVM(t)
	const unprivileged = ` exec setpriv --bounding-set -ipc_lock "$@"`
	t.Run("healthy", func(t *testing.T) {
		// Soft-RoCE cannot reach a GPU's memory.
		confined(t, `WEFT_TRANSPORTS=verbs WEFT_LIBCUDA='`+os.Getenv("WEFT_LIBCUDA")+`' exec "$@"`).finds(0,
			"ok rdma-devices|rxe0, rxe1", "ok device-access rxe0", "ok port-state rxe1:1", "ok gids rxe0:1|192.0.2.1 on d0",
			"ok mtu rxe0:1: 4096", "ok transfer verbs|zero-copy|native", "ok rails verbs|rxe0|rxe1", "ok order verbs|native",
			"warning gpu-transfer verbs|staged|nvidia-peermem")
	})
	t.Run("no locked memory", func(t *testing.T) {
		confined(t, `ulimit -l 64 && WEFT_TRANSPORTS=verbs,tcp`+unprivileged).finds(1,
			"failure locked-memory|64 KiB", "ok default-path : tcp|locked memory", "failure transfer verbs|locked memory",
			"ok order tcp")
	})
	t.Run("no device files", func(t *testing.T) {
		const hidden = ` exec unshare -m sh -c 'mount -t tmpfs none /dev/infiniband && exec "$@"' sh "$@"`
		confined(t, `WEFT_TRANSPORTS=verbs`+hidden).finds(1,
			"failure device-access rxe0|/dev/infiniband/uverbs0 is missing", "failure paths verbs")
	})
	t.Run("a port down and a small MTU", func(t *testing.T) {
		t.Cleanup(func() { link(t, "d0 mtu 4200", "0", "ACTIVE"); link(t, "d1 up", "1", "ACTIVE") })
		link(t, "d0 mtu 1500", "0", "ACTIVE")
		link(t, "d1 down", "1", "DOWN")
		confined(t, `ulimit -l 2048 && WEFT_TRANSPORTS=verbs`+unprivileged).finds(0,
			"warning port-state rxe1:1|DOWN", "note mtu rxe0:1|1024 of a possible 4096|d0 has 1500",
			"warning locked-memory|2 MiB", "warning transfer verbs|copied|locked memory", "ok order verbs")
		confined(t, `WEFT_TRANSPORTS=verbs WEFT_DEVICES=rxe1 exec "$@"`).finds(1, "failure port-state rxe1:1|ip link set",
			"failure paths verbs|not active")
	})
}

// link changes an interface, and waits for the state of its device's port.
func link(t *testing.T, args, device, state string) {
	t.Helper()
	if out, err := exec.Command("ip", strings.Fields("link set "+args)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for range 600 {
		text, _ := os.ReadFile("/sys/class/infiniband/rxe" + device + "/ports/1/state")
		if strings.Contains(string(text), state) {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
	t.Fatalf("after ip link set %s, the port is not %s", args, state)
}
