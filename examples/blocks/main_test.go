package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const asCommand = "BLOCKS_TEST_COMMAND"

func TestMain(m *testing.M) {
	testproc.Serve(map[string]func([]string) error{"borrower": borrowForever})
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	slog.SetLogLoggerLevel(slog.LevelError) // The tests lose clients on purpose.
	m.Run()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func borrow(ctx context.Context, c *client) error {
	err := c.ep.Send(ctx, tagRequest, weft.Bytes(numbers(0)))
	if err == nil {
		_, _, err = c.awaitSlot(ctx)
	}
	return err
}

func borrowForever(args []string) error {
	ctx := context.Background()
	if err := borrow(ctx, must(dial(ctx, must(weft.Open(weft.Config{})), args[0]))); err != nil {
		return err
	}
	fmt.Println("it has a slot")
	testproc.AwaitCue()
	return nil
}

func randomFile(t *testing.T, size int) (path string, data []byte) {
	path, data = filepath.Join(t.TempDir(), "file"), make([]byte, size)
	must(rand.Read(data))
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path, data
}

// fixture serves a file of one block and 5 bytes.
type fixture struct {
	*testing.T
	ctx           context.Context
	node          *weft.Node
	path, address string
	data          []byte
}

func newFixture(t *testing.T, lease time.Duration) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	f := &fixture{T: t, ctx: ctx, node: must(weft.Open(weft.Config{}))}
	f.path, f.data = randomFile(t, blockSize+5)
	s, served := must(newServer(f.node, f.path)), make(chan error)
	s.lease, f.address = lease, s.listener.Addr().String()
	go func() { served <- s.serve(ctx) }()
	t.Cleanup(func() {
		cancel()
		if err := <-served; err != nil || len(s.free) != slots {
			t.Errorf("the server ended with %d free slots: %v", len(s.free), err)
		}
		_ = f.node.Close() // The server has aborted its clients.
	})
	return f
}

func (f *fixture) dial() *client { return must(dial(f.ctx, f.node, f.address)) }

func (f *fixture) readsLastBlock(c *client) {
	f.Helper()
	buf := make([]byte, blockSize)
	if n, err := c.read(f.ctx, 1, buf); err != nil || !bytes.Equal(buf[:n], f.data[blockSize:]) {
		f.Fatalf("the last block has %d bytes: %v", n, err)
	}
}

func TestASecondProcessReadsTheFile(t *testing.T) {
	for _, transports := range []string{"", "tcp"} {
		for size, blocks := range map[int]int{0: 0, 1: 1, 2 * blockSize: 2, 9*blockSize + 17: 10} {
			path, data := randomFile(t, size)
			cmd := exec.CommandContext(t.Context(), os.Args[0], path)
			cmd.Env = append(os.Environ(), asCommand+"=1", "WEFT_TRANSPORTS="+transports, "GORACE=atexit_sleep_ms=0")
			want := fmt.Sprintf("%d bytes in %d blocks, SHA-256 %x\n", size, blocks, sha256.Sum256(data))
			if out, err := cmd.CombinedOutput(); err != nil || string(out) != want {
				t.Errorf("got %q, %v, want %q", out, err, want)
			}
		}
	}
}

func TestBadRequestIsRefusedAndTheNextIsServed(t *testing.T) {
	f := newFixture(t, time.Hour)
	c := f.dial()
	refused := func(tag weft.Tag, request []byte, want string) {
		t.Helper()
		err := c.ep.Send(f.ctx, tag, weft.Bytes(request))
		if _, _, refusal := c.awaitSlot(f.ctx); err != nil || !strings.Contains(fmt.Sprint(refusal), want) {
			t.Fatalf("got %v and %v, want %q", err, refusal, want)
		}
	}
	refused(tagRequest, numbers(2), "no block 2 in a file of 2")
	refused(tagRequest, numbers(1<<63), "no block 9223372036854775808")
	refused(tagRequest, nil, "0 bytes is no request")
	refused(tagRequest, make([]byte, 1<<20), "1048576 bytes is no request")
	refused(tagReturn, numbers(0), "tag 4")
	f.readsLastBlock(c)

	if err := os.Truncate(f.path, blockSize); err != nil {
		t.Fatal(err)
	}
	refused(tagRequest, numbers(1), "shrunk")
}

func TestSlotsOfDeadClientsAreFreed(t *testing.T) {
	f := newFixture(t, time.Hour)
	for range slots + 1 {
		child := testproc.Start(t, testproc.Spec{Role: "borrower", Args: []string{f.address}})
		child.Line()
		child.Signal(syscall.SIGKILL)
	}
	f.readsLastBlock(f.dial())
}

func TestClientThatOutstaysItsLeaseLearnsOfIt(t *testing.T) {
	f := newFixture(t, 200*time.Millisecond)
	late := f.dial()
	if err := borrow(f.ctx, late); err != nil {
		t.Fatal(err)
	}
	if _, _, err := late.awaitSlot(f.ctx); !errors.Is(err, weft.ErrPeerLost) {
		t.Fatalf("the server did not drop the client: %v", err)
	}
	if err := late.ep.SendSync(f.ctx, tagReturn, weft.Buffer{}); !errors.Is(err, weft.ErrPeerLost) {
		t.Fatalf("the late return gave %v", err)
	}
}
