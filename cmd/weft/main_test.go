package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/internal/perf"
	"github.com/weftcomm/weft/internal/testproc"
)

// The test binary is also the command, so --spawn can run it again.
const asCommand = "WEFT_TEST_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// command is one run of weft.
type command struct {
	*testing.T
	cmd    *exec.Cmd
	stdout bytes.Buffer
	stderr *bufio.Reader
}

// start runs a command line, which may begin with variables.
func start(t *testing.T, line string) *command {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	args, env := strings.Fields(line), []string{asCommand + "=1", "GORACE=atexit_sleep_ms=0"}
	for len(args) > 0 && strings.HasPrefix(args[0], "WEFT_") {
		args, env = args[1:], append(env, args[0])
	}
	c := &command{T: t, cmd: exec.CommandContext(ctx, os.Args[0], args...)}
	c.cmd.Env, c.cmd.Stdout = env, &c.stdout
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stderr, err := c.cmd.StderrPipe()
	if err = errors.Join(err, c.cmd.Start()); err != nil {
		t.Fatal(err)
	}
	c.stderr = bufio.NewReader(stderr)
	return c
}

// wait requires an exit status, and returns the rest of standard error.
func (c *command) wait(status int) string {
	c.Helper()
	text, _ := io.ReadAll(c.stderr)
	if _ = c.cmd.Wait(); c.cmd.ProcessState.ExitCode() != status {
		c.Fatalf("%v ended with %v, want status %d\n%s%s", c.cmd.Args[1:], c.cmd.ProcessState, status, &c.stdout, text)
	}
	return string(text)
}

func (c *command) results() []perf.Result {
	c.Helper()
	var doc perf.Document
	if err := json.Unmarshal(c.stdout.Bytes(), &doc); err != nil {
		c.Fatalf("standard output is not one JSON object: %v\n%s", err, &c.stdout)
	}
	return doc.Results
}

func output(t *testing.T, line string) *command {
	t.Helper()
	c := start(t, line)
	if text := c.wait(0); text != "" {
		t.Fatalf("%s wrote to standard error: %s", line, text)
	}
	return c
}

// startServer returns a server and its port.
func startServer(t *testing.T, line string) (*command, string) {
	t.Helper()
	server := start(t, line+" -p 0")
	text, _ := server.stderr.ReadString('\n')
	address, _, _ := strings.Cut(strings.TrimPrefix(text, "Waiting for a client on "), ". ")
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		t.Fatalf("the server said %q", text)
	}
	return server, port
}

func paths(t *testing.T) (names []string) {
	t.Helper()
	for line := range strings.Lines(output(t, "info").stdout.String()) {
		if f := strings.Fields(line); f[1] == "available" {
			names = append(names, f[0])
		}
	}
	return names
}

func near(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(b) }

func TestEveryTestVerifiesOnEveryPath(t *testing.T) {
	for _, path := range paths(t) {
		for _, test := range perf.Tests() {
			results := output(t, fmt.Sprintf("WEFT_TRANSPORTS=%s perf --spawn -t %s --sizes 0,7,64k:256k -n 70 -w 5 -O 5 -T 2 --verify --json", path, test.Name)).results()
			if len(results) != 5 {
				t.Fatalf("%s gave %d results", test.Name, len(results))
			}
			for i, r := range results {
				messages := 140.0
				if strings.HasSuffix(test.Name, "_lat") {
					messages *= 2
				}
				l := r.Latency
				switch {
				case r.Test != test.Name || r.Transport != path || r.Size != []int{0, 7, 64 << 10, 128 << 10, 256 << 10}[i],
					r.Iterations != 140 || !r.Verified || r.Interrupted || (r.Protocol == "rendezvous") != (i > 2),
					!near(*r.Rate, messages/r.Seconds) || !near(*r.Bandwidth, *r.Rate*float64(r.Size)/(1<<20)),
					*l.Mean <= 0 || *l.P50 <= 0 || *l.P50 > *l.P99 || *l.P99 > *l.P999 || *l.P999 > *l.Max:
					text, _ := json.Marshal(r)
					t.Errorf("on %s: %s", path, text)
				}
			}
		}
	}
}

// The promised names, and null for what a run was too short to sample.
func TestJSONFields(t *testing.T) {
	text := strings.Join(strings.Fields(output(t, "perf --spawn -t tag_bw -n 3 --json").stdout.String()), "")
	for _, want := range []string{
		`"format_version":1,"config":{`, `"results":[{"test":"tag_bw","size":8,"transport":"`,
		`"send_memory":"host","recv_memory":"host","iterations":3,"verified":false,"latency_us":{"mean":`,
		`"p50":null,"p99":null,"p999":null,"max":null},"bandwidth_mib_s":`, `"messages_per_s":`,
	} {
		if !strings.Contains(text, want) {
			t.Errorf("%s is not in %s", want, text)
		}
	}
}

func TestDefaultSuiteHasARowForEachPathAndSize(t *testing.T) {
	text := output(t, "perf --spawn --duration 5ms -w 1").stdout.String()
	rows := map[string]int{}
	for line := range strings.Lines(text) {
		if f := strings.Fields(line); len(f) == 7 && !strings.Contains(line, " - ") && strings.HasSuffix(f[2], "B") {
			rows[f[0]]++
		}
	}
	for _, path := range paths(t) {
		if rows[path] != len(perf.SuiteSizes()) {
			t.Fatalf("%d rows for %s in\n%s", rows[path], path, text)
		}
	}
}

func TestServerAndClientEndWithUCXsFinalRow(t *testing.T) {
	server, port := startServer(t, "perf --json")
	lines := strings.Split(output(t, "perf localhost -t tag_lat -s 1k -n 500 -f -p "+port).stdout.String(), "\n")
	row := lines[len(lines)-2]
	var v [8]float64
	for i, field := range strings.Fields(row) {
		v[i], _ = strconv.ParseFloat(field, 64)
	}
	// A ping-pong halves the time and doubles the rates, and MB is 2^20 bytes.
	if len(row) != 106 || v[0] != 500 || math.Abs(v[3]*v[7]/1e6-1) > 0.01 || math.Abs(v[5]*1024-v[7]) > 10 {
		t.Errorf("the final row is %q", row)
	}
	server.wait(0)
	if r := server.results(); len(r) != 1 || r[0].Size != 1024 {
		t.Errorf("the server reported %+v", r)
	}
}

// relay passes connections on to a port, and flips one bit of what goes one
// way on each that gets so far.
func relay(t *testing.T, port string, toServer bool, at int64) string {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var tasks sync.WaitGroup
	t.Cleanup(func() { _ = l.Close(); tasks.Wait() })
	pass := func(to, from net.Conn, corrupt bool) {
		defer to.Close()
		if b := make([]byte, 1); corrupt {
			_, _ = io.CopyN(to, from, at)
			if _, err := from.Read(b); err == nil {
				_, _ = to.Write([]byte{b[0] ^ 4})
			}
		}
		_, _ = io.Copy(to, from)
	}
	tasks.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			server, err := new(net.Dialer).DialContext(t.Context(), "tcp", "127.0.0.1:"+port)
			if err != nil {
				_ = client.Close()
				continue
			}
			tasks.Go(func() { pass(server, client, toServer) })
			tasks.Go(func() { pass(client, server, !toServer) })
		}
	})
	return l.Addr().String()
}

func TestVerifyCatchesOneFlippedBit(t *testing.T) {
	for _, c := range []struct {
		test     string
		toServer bool
	}{{"tag_bw", true}, {"tag_lat", true}, {"tag_lat", false}} {
		run := func(flags string) (server, client *command) {
			server, port := startServer(t, "WEFT_TRANSPORTS=tcp perf")
			return server, start(t, fmt.Sprintf("perf %s -t %s -s 50000 -n 9 -w 0 %s", relay(t, port, c.toServer, 175_000), c.test, flags))
		}
		server, client := run("--verify")
		for _, side := range []*command{client, server} {
			if text := side.wait(exitFailed); !strings.Contains(text, "verification failed: byte 24") || !strings.Contains(text, "of message 4 ") {
				t.Errorf("%+v: %s", c, text)
			}
		}
		// Nothing else notices, so it was the check that did.
		server, client = run("")
		client.wait(0)
		server.wait(0)
	}
}

func TestBadFlagGetsOneLineThatNamesTheCause(t *testing.T) {
	for line, want := range map[string]string{
		"perf --spawn -t tag_late":            `unknown test "tag_late"; the tests are tag_lat, tag_bw`,
		"perf --spawn -s 8q":                  `"8q" is not a size`,
		"perf --spawn -s -1":                  `"-1" is not a size`,
		"perf --spawn -s 2T":                  "must be from 0 to 1 TiB",
		"perf --spawn -s 1T -T 200":           "the buffers need",
		"perf --spawn --sizes 64:8":           "starts at 64, above its end at 8",
		"perf --spawn -s 8 --sizes 8:16":      "-s and --sizes",
		"perf --spawn -n -3":                  "0 or more",
		"perf --spawn -O 0":                   "from 1 to 65536",
		"perf --spawn -T 1000":                "from 1 to 256",
		"perf --spawn --duration soon":        "a time above zero",
		"perf --spawn -c one":                 "CPU numbers",
		"perf -c 5000":                        "CPU",
		"perf -p 70000":                       "from 0 to 65535",
		"perf --spawn localhost":              "takes no address",
		"perf localhost":                      "needs a test",
		"perf localhost extra -t tag_lat":     "one server address",
		"perf --frobnicate":                   "unknown flag: --frobnicate",
		"perf -t":                             "needs an argument",
		"pref":                                `unknown command "pref"`,
		"WEFT_TRANSPORTS=rocket perf --spawn": `unknown transport "rocket"`,
	} {
		c := start(t, line)
		if text := c.wait(exitUsage); !strings.Contains(text, want) || strings.Count(text, "\n") != 1 || c.stdout.Len() > 0 {
			t.Errorf("%s: %q, want one line with %q", line, text, want)
		}
	}
}

func TestMissingPathIsAnError(t *testing.T) {
	if text := start(t, "WEFT_TRANSPORTS=verbs perf --spawn -t tag_lat").wait(exitFailed); !strings.Contains(text, "verbs: it is not part") {
		t.Error(text)
	}
}

func TestInfoAndVersion(t *testing.T) {
	text := strings.Join(strings.Fields(output(t, "WEFT_TRANSPORTS=tcp,ofi info").stdout.String()), " ")
	for _, want := range []string{"shm not available: it is not listed in WEFT_TRANSPORTS", "ofi not available: it is not part", "tcp available"} {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in %q", want, text)
		}
	}
	if text := output(t, "version").stdout.String(); !strings.HasPrefix(text, "weft ") || !strings.Contains(text, "protocol 1") {
		t.Error(text)
	}
}
