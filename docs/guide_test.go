package docs

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

var (
	goBlock     = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")
	indentation = regexp.MustCompile(`(?m)^\t+`)
	hostAndPort = regexp.MustCompile(`\S*:\d+`)
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// bounded returns a context that ends a test which would otherwise hang.
func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// A block must be a run of whole lines of a source file. It may be indented differently.
func TestEveryGoBlockOfTheGuideIsCompiled(t *testing.T) {
	var source []byte
	snippets := must(filepath.Glob("snippets*_test.go"))
	for _, file := range append(must(filepath.Glob("../examples/tutorial/*/main.go")), snippets...) {
		source = append(source, indentation.ReplaceAll(must(os.ReadFile(file)), nil)...)
	}
	blocks := 0
	for _, page := range must(filepath.Glob("guide/*.md")) {
		for _, block := range goBlock.FindAllSubmatch(must(os.ReadFile(page)), -1) {
			blocks++
			lines := append([]byte("\n"), indentation.ReplaceAll(block[1], nil)...)
			if !bytes.Contains(source, lines) {
				t.Errorf("%s shows code that is in neither examples/tutorial nor snippets_test.go:\n%s", page, block[1])
			}
		}
	}
	if blocks == 0 {
		t.Error("found no Go block in the guide")
	}
}

// tutorial runs the programs of guide/start.md, and holds their output against that page.
type tutorial struct {
	dir  string // The programs have been built here.
	page string // Its addresses have been replaced with ADDRESS.
}

func (tu tutorial) command(t *testing.T, program, address string, env []string) *exec.Cmd {
	cmd := exec.CommandContext(bounded(t), filepath.Join(tu.dir, program), address)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WEFT_") })
	cmd.Env = append(cmd.Env, env...)
	return cmd
}

// expect fails unless a block of the page ends with the program's command line and this output.
func (tu tutorial) expect(t *testing.T, program, output string) {
	t.Helper()
	transcript := "./" + program + " ADDRESS\n" + hostAndPort.ReplaceAllString(output, "ADDRESS") + "```"
	if !strings.Contains(tu.page, transcript) {
		t.Errorf("guide/start.md does not show this output of %s:\n%s", program, output)
	}
}

// listen starts a program that listens. It returns the address, and a function that waits for the program's end.
func (tu tutorial) listen(t *testing.T, program string, env ...string) (address string, wait func()) {
	cmd := tu.command(t, program, "127.0.0.1:0", env)
	output := bufio.NewReader(must(cmd.StdoutPipe()))
	cmd.Stderr = cmd.Stdout
	check(cmd.Start())
	first := must(output.ReadString('\n'))
	return hostAndPort.FindString(first), func() {
		tu.expect(t, program, first+string(must(io.ReadAll(output))))
		check(cmd.Wait())
	}
}

// dial runs a program that dials, and fails unless its output has the text that tells its run from the page's others.
func (tu tutorial) dial(t *testing.T, program, address, text string, env ...string) {
	output, err := tu.command(t, program, address, env).CombinedOutput()
	if !bytes.Contains(output, []byte(text)) {
		t.Fatalf("%s did not print %q (%v):\n%s", program, text, err, output)
	}
	tu.expect(t, program, string(output))
}

func TestTutorialPrintsWhatItsPageShows(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the page shows shared memory, which needs Linux")
	}
	tu := tutorial{t.TempDir(), hostAndPort.ReplaceAllString(string(must(os.ReadFile("guide/start.md"))), "ADDRESS")}
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s", "-o", tu.dir, "../examples/tutorial/...")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, output)
	}
	secretFile := filepath.Join(t.TempDir(), "job.secret")
	check(os.WriteFile(secretFile, []byte("a secret for this test and no other\n"), 0o600))
	// Ruling out shared memory gives two processes on loopback the path that two hosts have.
	twoHosts := []string{"WEFT_TRANSPORTS=tcp", "WEFT_SECRET_FILE=" + secretFile}

	address, wait := tu.listen(t, "server")
	tu.dial(t, "client", address, "over shm")
	wait()

	address, wait = tu.listen(t, "server", twoHosts...)
	tu.dial(t, "client", address, "credentials refused")
	tu.dial(t, "client", address, "over tcp", twoHosts...)
	wait()

	address, wait = tu.listen(t, "owner")
	tu.dial(t, "writer", address, "mapped: true")
	wait()

	address, wait = tu.listen(t, "owner", twoHosts...)
	tu.dial(t, "writer", address, "mapped: false", twoHosts...)
	wait()
}

func TestSnippetsDoWhatTheGuideSays(t *testing.T) {
	ctx := bounded(t)
	node := must(weft.Open(weft.Config{Logger: slog.New(slog.DiscardHandler)})) // It loses a peer on purpose.
	defer node.Close()
	listener := must(node.Listen("127.0.0.1:0"))
	address := listener.Addr().String()
	a := must(node.Dial(ctx, address))
	b := must(listener.Accept(ctx))
	large := bytes.Repeat([]byte("weft"), 1<<18)
	same := func(snippet string, got, want []byte) {
		t.Helper()
		if !bytes.Equal(got, want) {
			t.Errorf("%s gave %.40q, want %.40q", snippet, got, want)
		}
	}
	done := make(chan error, 1)

	atA, atB := make([]byte, len(large)), make([]byte, len(large))
	go func() { done <- exchange(ctx, a, 0, large, atA) }()
	check(errors.Join(exchange(ctx, b, 0, large, atB), <-done))
	same("exchange", atA, large)

	go func() { done <- sendPart(ctx, node, address, 1, large) }()
	same("sendPart and receiveWhole", must(receiveWhole(ctx, must(listener.Accept(ctx)), 1)), large)
	check(<-done)

	// A request that is too long costs its sender the endpoint, and the server goes on.
	serving, stop := context.WithCancel(ctx)
	go func() { done <- echo(serving, node) }()
	careless := must(node.Dial(ctx, address))
	must(listener.Accept(ctx))
	check(careless.Send(ctx, kindRequest, weft.Bytes(large[:5000])))
	if _, _, err := nextReply(ctx, careless, atA); !errors.Is(err, weft.ErrPeerLost) {
		t.Errorf("a request that is too long gave %v, want ErrPeerLost", err)
	}
	check(a.Send(ctx, kindRequest|42, weft.Bytes(large[:4])))
	if id, n, err := nextReply(ctx, a, atA); id != 42 || n != 4 || err != nil {
		t.Errorf("nextReply gave id %d, %d bytes and %v, want id 42 and 4 bytes", id, n, err)
	}
	stop()
	if err := <-done; !errors.Is(err, context.Canceled) {
		t.Errorf("echo ended with %v, want its context's error", err)
	}

	region := must(node.Allocate(64, weft.CanWrite|weft.CanAtomic))
	defer region.Close()
	remote := must(a.Attach(ctx, region.Key()))
	check(errors.Join(appendRecord(ctx, remote, []byte("warp")), appendRecord(ctx, remote, []byte("weft"))))
	same("appendRecord", region.Bytes()[8:16], []byte("warpweft"))

	files := map[string][]byte{}
	check(errors.Join(serveStore(node, files), store(ctx, a, "name", large)))
	same("store", files["name"], large)

	server, socket := must(weft.Open(weft.Config{})), "unix:"+filepath.Join(t.TempDir(), "s")
	serving, stop = context.WithCancel(ctx)
	go func() { done <- serveValues(serving, server, socket, map[string][]byte{"key": large}) }()
	client := must(node.NewClient(weft.ClientConfig{}, socket))
	for key, want := range map[string][]byte{"key": large, "other": nil} {
		value, _, err := getValue(ctx, client, key)
		check(err)
		same("getValue", value, want)
	}
	if _, err := client.CallAlloc(ctx, getID, []byte("key"), weft.Vector(large, large)); err == nil {
		t.Error("limitSize let a large payload through")
	}
	stop()
	check(errors.Join(client.Close(), <-done))

	same("gather", must(gather(ctx, 7)), []byte{7})

	mux := http.NewServeMux()
	mountSnapshot(mux, node)
	go func() { done <- serveHTTP(listener, mux) }()
	response := must(newHTTPClient(node).Get("http://" + address + "/debug/weft"))
	same("the HTTP server", []byte(response.Status), []byte("200 OK"))
	check(errors.Join(response.Body.Close(), listener.Close()))
	if err := <-done; !errors.Is(err, net.ErrClosed) {
		t.Errorf("serveHTTP ended with %v, want net.ErrClosed", err)
	}
}
