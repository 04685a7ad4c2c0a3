package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

// The test binary is also the command, so --spawn can run it again.
const asCommand = "WEFT_TEST_COMMAND"

// The tests that mostly wait, and the long ones that judge no timing, call t.Parallel. The others
// run first, one at a time, so that no test which compares speeds has to share the CPUs.
func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	slog.SetLogLoggerLevel(slog.LevelError) // The tests' own nodes lose their peers on purpose.
	defer gputest.Install()()
	_ = flag.Set("test.parallel", "4") // The command line is parsed later, and overrides this.
	m.Run()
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
	for _, name := range []string{"WEFT_LIBCUDA", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	for len(args) > 0 && (strings.HasPrefix(args[0], "WEFT_") || strings.HasPrefix(args[0], "UCX_")) {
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

// risenCounters is weft perf's note about the host's ports. Any run may get it, as when soft-RoCE sends a packet again.
var risenCounters = regexp.MustCompile(`(?m)^Port counters that rose during the run.*\n(  .* rose by .*\n)+`)

// wait requires an exit status, and returns the rest of standard error, without risenCounters.
func (c *command) wait(status int) string {
	c.Helper()
	text, _ := io.ReadAll(c.stderr)
	_ = c.cmd.Wait()
	if c.cmd.ProcessState.ExitCode() != status {
		c.Fatalf("%v ended with %v, want status %d\n%s%s", c.cmd.Args[1:], c.cmd.ProcessState, status, &c.stdout, text)
	}
	return risenCounters.ReplaceAllString(string(text), "")
}

func (c *command) results() []results.Result {
	c.Helper()
	var doc results.Document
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

// withAnyWindow is output for a line that gives -O to tests that may have no window.
func withAnyWindow(t *testing.T, line string) *command {
	t.Helper()
	c := start(t, line)
	for note := range strings.Lines(c.wait(0)) {
		if !strings.HasPrefix(note, "-O has no effect") {
			t.Fatalf("%s wrote to standard error: %s", line, note)
		}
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
	text, _, _ := strings.Cut(output(t, "info").stdout.String(), "Kinds of memory")
	for line := range strings.Lines(text) {
		if f := strings.Fields(line); f[1] == "available" {
			names = append(names, f[0])
		}
	}
	return names
}

func near(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(b) }

// sizesFor returns sizes on both sides of what a test could get wrong.
func sizesFor(test string) []int {
	switch {
	case strings.HasSuffix(test, "add") || strings.HasSuffix(test, "swap"):
		return []int{4, 8}
	case strings.HasSuffix(test, "_batch"):
		return []int{0, 7, 4096}
	case test == "ucp_put_lat" || strings.HasPrefix(test, "stream_"):
		return []int{1, 3, 7, 8, 64 << 10, 256<<10 + 1}
	}
	return []int{0, 7, 64 << 10, 256 << 10}
}

func TestEveryTestVerifiesOnEveryPath(t *testing.T) {
	t.Parallel()
	all := paths(t)
	for turn, path := range all {
		for i, test := range perf.Tests() {
			if strings.HasPrefix(test.Name, "cuda_") {
				continue // TestGPUTestsVerifyInEveryKindOfMemory runs these.
			}
			if testing.Short() && i%len(all) != turn {
				continue // The paths take turns.
			}
			if r := verifies(t, path, test.Name, ""); r.Region != nil {
				registered := verifies(t, path, test.Name, "--register")
				mapped := r.Protocol == "mapped"
				if *r.Region != "allocated" || mapped != (path == "shm") || mapped != (r.Unmapped == "") ||
					*registered.Region != "registered" || registered.Protocol != "served" || registered.Unmapped == "" {
					t.Errorf("%s on %s: %+v, and with --register %+v", test.Name, path, r, registered)
				}
			} else if (r.Protocol == "rendezvous") == strings.HasPrefix(test.Name, "stream_") {
				t.Errorf("%s on %s: a large message went by %s", test.Name, path, r.Protocol)
			}
		}
	}
}

// verifies runs a test at its sizes, checks the arithmetic, and returns the last result.
func verifies(t *testing.T, path, test, flags string) results.Result {
	t.Helper()
	sizes := sizesFor(test)
	list := strings.ReplaceAll(strings.Trim(fmt.Sprint(sizes), "[]"), " ", ",")
	const format = "WEFT_TRANSPORTS=%s perf --spawn -t %s --sizes %s --blocks 30 -n 72 -w 5 -O 5 -T 2 --verify --json %s"
	results := withAnyWindow(t, fmt.Sprintf(format, path, test, list, flags)).results()
	if len(results) != len(sizes) {
		t.Fatalf("%s gave %d results", test, len(results))
	}
	messages, blocks := 144.0, 1
	if strings.HasSuffix(test, "_lat") {
		messages *= 2
	} else if strings.HasSuffix(test, "_batch") {
		blocks = 30
	}
	for i, r := range results {
		switch l := r.Latency; {
		case r.Test != test || r.Transport != path || r.Size != sizes[i] || r.Blocks != blocks,
			r.Iterations != 144 || !r.Verified || r.Interrupted,
			!near(*r.Rate, messages/r.Seconds) || !near(*r.Bandwidth, *r.Rate*float64(r.Size*blocks)/(1<<20)),
			*l.Mean <= 0 || *l.P50 <= 0 || *l.P50 > *l.P99 || *l.P99 > *l.P999 || *l.P999 > *l.Max:
			text, _ := json.Marshal(r)
			t.Errorf("on %s: %s", path, text)
		}
	}
	return results[len(results)-1]
}

func TestManyClientsShareANodeAndReportTheirCPUTime(t *testing.T) {
	const line = "perf --spawn -t stream_clients_lat -T 300 -n 20 -w 0 --verify"
	r := output(t, line+" --json").results()[0]
	if r.Iterations != 300*20 || !r.Verified || r.CPU == nil || r.CPU.Client <= 0 || *r.CPU.Server <= 0 {
		t.Errorf("the result is %+v, with the CPU times %+v", r, r.CPU)
	}
	text := output(t, "perf -l -t tag_clients_lat -T 3 -n 20").stdout.String()
	if !regexp.MustCompile(`-T 3: [\d,.]+ requests/s, each taking [\d,.]+ µs of CPU time\.`).MatchString(text) {
		t.Errorf("the table is\n%s", text)
	}
}

// The JSON object has the documented names, and null for what a run was too short to sample.
func TestJSONFields(t *testing.T) {
	text := strings.Join(strings.Fields(output(t, "perf --spawn -t tag_bw -n 3 --json").stdout.String()), "")
	for _, want := range []string{
		`"format_version":1,"time":"20`, `"config":{`, `"results":[{"test":"tag_bw","size":8,"transport":"`,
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
		if f := strings.Fields(line); len(f) == 9 && !strings.Contains(line, " - ") && strings.HasSuffix(f[2], "B") {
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

// relay forwards connections to a port. On each, meddle forwards the first bytes of one direction, and
// may change them.
func relay(t *testing.T, port string, toServer bool, meddle func(to io.Writer, from io.Reader)) string {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var tasks sync.WaitGroup
	t.Cleanup(func() { _ = l.Close(); tasks.Wait() })
	pass := func(to, from net.Conn, corrupt bool) {
		defer to.Close()
		if corrupt {
			meddle(to, from)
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
	}{
		{"tag_bw", true}, {"tag_lat", true}, {"tag_lat", false},
		{"ucp_put_lat", true}, {"ucp_put_lat", false}, {"ucp_put_bw", true}, {"ucp_get", false},
		{"ucp_am_lat", true}, {"ucp_am_lat", false}, {"ucp_am_bw", true},
		{"stream_lat", true}, {"stream_lat", false}, {"stream_bw", true},
		{"put_signal_lat", false}, {"put_signal_bw", true}, {"put_batch", true}, {"get_batch", false},
	} {
		run := func(flags string) (server, client *command) {
			server, port := startServer(t, "WEFT_TRANSPORTS=tcp perf")
			address := relay(t, port, c.toServer, func(to io.Writer, from io.Reader) { flip(to, from, 175_000) })
			return server, start(t, fmt.Sprintf("perf %s -t %s -s 50000 --blocks 2 -n 9 -w 0 %s", address, c.test, flags))
		}
		server, client := run("--verify")
		for _, side := range []*command{client, server} {
			text := side.wait(exitFailed)
			if !strings.Contains(text, "verification failed: byte 2") || !strings.Contains(text, "of message 4 ") {
				t.Errorf("%+v: %s", c, text)
			}
		}
		// Without --verify the run succeeds, so it was the verification that found the flip.
		server, client = run("")
		client.wait(0)
		server.wait(0)
	}
}

// flip passes at bytes on, and the next with one bit changed.
func flip(to io.Writer, from io.Reader, at int64) {
	b := make([]byte, 1)
	_, _ = io.CopyN(to, from, at)
	if _, err := from.Read(b); err == nil {
		_, _ = to.Write([]byte{b[0] ^ 4})
	}
}

func TestVerifyCatchesAWrongAtomic(t *testing.T) {
	for _, test := range []string{"ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"} {
		server, port := startServer(t, "WEFT_TRANSPORTS=tcp perf")
		// The first operation's value follows its operation and size.
		address := relay(t, port, true, func(to io.Writer, from io.Reader) {
			for seen, b := "", make([]byte, 1); len(seen) < 1<<16; {
				if _, err := from.Read(b); err != nil {
					return
				}
				_, _ = to.Write(b)
				seen += string(b)
				if firstOperation.MatchString(seen[max(len(seen)-8, 0):]) {
					flip(to, from, 0)
					return
				}
			}
		})
		client := start(t, fmt.Sprintf("perf %s -t %s -n 9 -w 0 --verify", address, test))
		text := client.wait(exitFailed)
		if !strings.Contains(text, "verification failed") && !strings.Contains(text, "9 operations were made and 13") {
			t.Errorf("%s: %s", test, text)
		}
		server.wait(exitFailed)
	}
}

var firstOperation = regexp.MustCompile(`^[\x01-\x03]\x08[\x00\x01]\x00{5}$`)

func TestBadFlagGetsOneLineThatNamesTheCause(t *testing.T) {
	for line, want := range map[string]string{
		"perf --spawn -t tag_late":             `unknown test "tag_late"; the tests are tag_lat, tag_bw`,
		"perf --spawn -s 8q":                   `"8q" is not a size`,
		"perf --spawn -s -1":                   `"-1" is not a size`,
		"perf --spawn -s 2T":                   "must be from 0 to 1 TiB",
		"perf --spawn -s 1T -T 200":            "the buffers need",
		"perf --spawn -t ucp_fadd -s 16":       "ucp_fadd needs 4 or 8",
		"perf --spawn -t stream_lat -s 0":      "must be from 1 to",
		"perf --spawn -t put_batch --blocks 0": "from 1 to 262144",
		"perf --spawn -t get_batch -s 1T":      "the buffers need",
		"perf --spawn --sizes 64:8":            "starts at 64, above its end at 8",
		"perf --spawn -s 8 --sizes 8:16":       "-s and --sizes",
		"perf --spawn -n -3":                   "0 or more",
		"perf --spawn -O 65537":                "from 0 to 65536",
		"perf --spawn -T 1000":                 "from 1 to 256",
		"perf -l -t tag_clients_lat -T 1025":   "from 1 to 1024",
		"perf --spawn --duration soon":         "a time above zero",
		"perf --spawn -c one":                  "CPU numbers",
		"perf -c 5000":                         "CPU",
		"perf -p 70000":                        "from 0 to 65535",
		"perf --spawn localhost":               "takes no address",
		"perf localhost":                       "needs a test",
		"perf localhost extra -t tag_lat":      "one server address",
		"perf --frobnicate":                    "unknown flag: --frobnicate",
		"perf -t":                              "needs an argument",
		"perf -l --spawn":                      "use one",
		"perf -l -s 8:64M":                     "--sizes makes a sweep",
		"perf -l -s 1,024":                     "no separator of thousands",
		"perf -l -s 1:65537":                   "from 1 to 65536 pieces",
		"perf -l -s 8,16 -D iov -i 8":          "longer than the stride",
		"perf -l -D iov,list":                  "one of contig, iov",
		"perf -l -E nap":                       "one of poll, sleep",
		"perf -l -t ucp_am_bw -H 5k":           "from 0 to 4096",
		"perf -l --min-bandwidth 100G":         "such as 900MiB/s",
		"perf -l --save /dev/null/a":           "--save: cannot write /dev/null/a",
		"perf -p 0 --html .":                   "--html: cannot write .",
		"perf -l --save a --html ./a":          "both name",
		"pref":                                 `unknown command "pref"`,
		"WEFT_TRANSPORTS=rocket perf --spawn":  `unknown transport "rocket"`,
	} {
		c := start(t, line)
		if text := c.wait(exitUsage); !strings.Contains(text, want) || strings.Count(text, "\n") != 1 || c.stdout.Len() > 0 {
			t.Errorf("%s: %q, want one line with %q", line, text, want)
		}
	}
}

func TestMissingPathIsAnError(t *testing.T) {
	text := start(t, "WEFT_TRANSPORTS=verbs WEFT_DEVICES=none perf --spawn -t tag_lat").wait(exitFailed)
	if !strings.Contains(text, "; verbs: ") {
		t.Error(text)
	}
}

func TestInfoAndVersion(t *testing.T) {
	text := strings.Join(strings.Fields(output(t, "WEFT_TRANSPORTS=tcp,ofi info").stdout.String()), " ")
	for _, want := range []string{
		"shm not available: it is not listed in WEFT_TRANSPORTS", "ofi not available:", "tcp available",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in %q", want, text)
		}
	}
	text = output(t, "version").stdout.String()
	if !strings.HasPrefix(text, "weft ") || !strings.Contains(text, fmt.Sprint("protocol ", wire.NewestVersion)) {
		t.Error(text)
	} else if byFlag := output(t, "--version").stdout.String(); byFlag != text {
		t.Errorf("--version prints %q, and version %q", byFlag, text)
	}
}
