package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// noHardware keeps the state of this machine's own cards out of a test.
const noHardware = "WEFT_TRANSPORTS=shm,tcp WEFT_LIBCUDA= "

// patient runs the doctor with a timeout that a busy machine does not reach.
const patient = "doctor --timeout 80s "

func (c *command) report() (r doctorReport) {
	c.Helper()
	if err := json.Unmarshal(c.stdout.Bytes(), &r); err != nil {
		c.Fatalf("standard output is not one JSON object: %v\n%s", err, &c.stdout)
	}
	return r
}

// finds requires an exit status, and findings. Each wanted finding is "STATUS CHECK SUBJECT", followed
// by words that it must have, with "|" between.
func (c *command) finds(status int, want ...string) {
	c.Helper()
	if text := c.wait(status); text != "" {
		c.Errorf("it wrote to standard error: %s", text)
	}
	var lines []string
	for _, f := range c.report().Findings {
		lines = append(lines, fmt.Sprintf("%s %s %s: %s Cure: %s", f.Status, f.Check, f.Subject, f.Seen, f.Cure))
	}
	for _, w := range want {
		parts := strings.Split(w, "|")
		if !slices.ContainsFunc(lines, func(line string) bool {
			lacks := func(s string) bool { return !strings.Contains(line, s) }
			return strings.HasPrefix(line, parts[0]) && !slices.ContainsFunc(parts[1:], lacks)
		}) {
			c.Errorf("no %q in\n%s", w, strings.Join(lines, "\n"))
		}
	}
	if c.report().Healthy != (status == 0) {
		c.Errorf("healthy is not what the status %d says", status)
	}
}

func TestDoctorPassesAHealthyHostAndKeepsItsFields(t *testing.T) {
	c := start(t, noHardware+"WEFT_SECERT=hunter2 "+patient+"--json")
	c.finds(0, "warning variables WEFT_SECERT|WEFT_SECRET", "ok peer", "ok transfer tcp|eager; rendezvous", "ok order tcp")
	var top map[string]json.RawMessage
	var findings []map[string]string
	if err := json.Unmarshal(c.stdout.Bytes(), &top); err != nil || json.Unmarshal(top["findings"], &findings) != nil {
		t.Fatal(&c.stdout)
	}
	const want = "1 [findings healthy interrupted machine peer time version weft] [check cure group seen status subject]"
	topKeys, findingKeys := slices.Sorted(maps.Keys(top)), slices.Sorted(maps.Keys(findings[0]))
	if got := fmt.Sprintf("%s %v %v", top["version"], topKeys, findingKeys); got != want {
		t.Errorf("the format is %s", got)
	}
	if strings.Contains(c.stdout.String(), "hunter2") {
		t.Error("it shows a variable's value")
	}
}

func TestDoctorShowsABadValueAsAFinding(t *testing.T) {
	c := start(t, noHardware+"WEFT_RAILS=\x1b[2J doctor")
	stderr, text := c.wait(1), c.stdout.String()
	for _, want := range []string{
		"\nSettings\n", "\n  FAILURE  values         WEFT_RAILS: ", "\n                          Cure: Correct",
		"\n1 failure (values), ",
	} {
		if !strings.Contains(text, want) || strings.Contains(text, "\x1b") || stderr != "" {
			t.Fatalf("no %q in\n%s%s", want, text, stderr)
		}
	}
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, " ") && len(line) > doctorWidth+1 {
			t.Errorf("too wide: %s", line)
		}
	}
}

func TestDoctorUsage(t *testing.T) {
	for _, args := range []string{
		"a b", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:http", ":1", "tcp://127.0.0.1:1", "127.0.0.1:1:2",
		"--timeout 0", "--wrong",
	} {
		if c := start(t, "doctor "+args); c.wait(2) == "" || c.stdout.Len() != 0 {
			t.Errorf("%s printed %s", args, &c.stdout)
		}
	}
	for text, want := range map[string]string{"a": "a:13337", "::1": "[::1]:13337", "[fe80::1%lo]:7": "[fe80::1%lo]:7"} {
		if got, err := peerAddress(text); got != want {
			t.Errorf("%s is %s, %v", text, got, err)
		}
	}
}

func TestDoctorExaminesAServerInOneRun(t *testing.T) {
	server, port := startServer(t, withSecret+"WEFT_TRANSPORTS=tcp perf")
	line := patient + "--json 127.0.0.1:" + port
	start(t, noHardware+"WEFT_SECRET=another-secret-of-these-tests "+line).finds(1, "failure peer|different secrets")
	start(t, noHardware+withSecret+line).finds(0, "ok default-path : tcp, encrypted; not shm: ", "ok transfer tcp",
		"ok order tcp")
	server.wait(0)
}

func TestDoctorMovesGPUMemory(t *testing.T) {
	t.Parallel()
	gputest.Need(t)
	start(t, "WEFT_TRANSPORTS=shm,tcp "+patient+"--json").finds(0, "ok libcuda", "ok gpu-transfer shm|small; direct",
		"ok gpu-transfer tcp|staged")
	for settings, want := range map[string]string{
		"WEFT_LIBCUDA=none": "note gpu-transfer shm|the peer's host memory|libcuda",
		"WEFT_STAGE_GPU=1":  "warning gpu-transfer shm|staged through the host",
	} {
		server, port := startServer(t, settings+" perf")
		start(t, "WEFT_TRANSPORTS=shm "+patient+"--json 127.0.0.1:"+port).finds(0, want)
		server.wait(0)
	}
}

func TestDoctorJudgesCredentialsAndShowsNone(t *testing.T) {
	file := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(file, []byte("hunter2-hunter2-hunter2\n"), 0o600); err != nil || os.Chmod(file, 0o644) != nil {
		t.Fatal(err)
	}
	certificate := strings.Join(authtest.NewAuthority(t).Env("node.invalid"), " ")
	c := start(t, noHardware+certificate+" WEFT_ENCRYPT=1 WEFT_SECRET_FILE="+file+" "+patient+"--json")
	c.finds(0, "warning credentials|under 32", "warning private-files WEFT_SECRET_FILE|0644",
		"ok private-files WEFT_TLS_KEY", "ok certificate|node.invalid", "ok order tcp")
	misplaced := start(t, noHardware+"WEFT_SECRET_FILE=hunter2 doctor --json")
	misplaced.finds(1, "failure values|WEFT_SECRET_FILE")
	short := start(t, noHardware+"WEFT_SECRET=hunter2 doctor --json")
	short.finds(1, "failure values|short enough to guess")
	if text := c.stdout.String() + misplaced.stdout.String() + short.stdout.String(); strings.Contains(text, "hunter2") {
		t.Error(text)
	}
}

func TestDoctorReportsWhatItHasWhenInterrupted(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	c := start(t, noHardware+"doctor --json --timeout 1h "+silent.Addr().String())
	go func() {
		if conn, err := silent.Accept(); err == nil {
			defer conn.Close()
			_ = c.cmd.Process.Signal(os.Interrupt) // If this fails, so does the wait for the command.
			<-t.Context().Done()
		}
	}()
	c.finds(exitInterrupted, "ok values")
	if !c.report().Interrupted {
		t.Error(&c.stdout)
	}
}
