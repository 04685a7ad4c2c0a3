package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestPayloadHasTheBytesAtAnySize(t *testing.T) {
	served(t, func(x *access) {
		stored := make(chan []byte, 1)
		x.ok(x.owner.Handle(0, func(ctx context.Context, m weft.Message) {
			again := make([]byte, m.Len())
			if p := m.Payload(); m.Err() != nil || m.Fetch(ctx, weft.Bytes(again)) != nil || !bytes.Equal(p, again) {
				x.Errorf("a payload of %d bytes differs from its fetch, or failed: %v", m.Len(), m.Err())
			}
			stored <- bytes.Clone(m.Payload())
		}))
		for id, size := range []int{0, 8, eager, eager + 1, large, 20 << 20, 8} {
			x.ok(x.a.SendActive(x.ctx, 0, nil, weft.Bytes(payload(id, size))))
			x.same("the payload", <-stored, payload(id, size))
		}
	})
}

// lockedLog is a log that a test may read while a node writes it.
type lockedLog chan string

func (l lockedLog) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestPayloadPastItsLimitFailsTheSender(t *testing.T) {
	const tooLarge = 1<<30 + 1
	untouched, err := syscall.Mmap(-1, 0, tooLarge, syscall.PROT_READ, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(untouched) }()
	onEveryPath(t, func(r *rig) {
		log := make(lockedLog, 4)
		server := r.open(weft.Config{Logger: slog.New(slog.NewTextHandler(log, nil))})
		a, _ := r.join(r.open(weft.Config{}), server)
		r.ok(server.Handle(0, func(ctx context.Context, m weft.Message) {
			if m.Payload() != nil || m.IsCall() && (!errors.Is(m.Err(), weft.ErrLimit) || m.Reply(ctx, weft.Buffer{}) != nil) {
				r.Errorf("the handler got a payload, or the error %v", m.Err())
			}
		}))
		_, err := a.Call(r.ctx, 0, nil, weft.Bytes(untouched), weft.Buffer{})
		r.is(err, weft.ErrLimit, "1 GiB", "Fetch")
		r.is(a.SendActive(r.ctx, 0, nil, weft.Bytes(untouched)), weft.ErrLimit, "1 GiB")
		if line := <-log; !strings.Contains(line, "nil Payload") || len(log) > 0 {
			r.Fatalf("the log has %q and %d more lines; only the handler that ignored the error belongs there", line, len(log))
		}

		// A handler that goes on to Fetch takes any size.
		r.ok(server.Handle(1, func(ctx context.Context, m weft.Message) {
			if m.Payload() != nil || !errors.Is(m.Fetch(ctx, weft.Bytes(make([]byte, large))), weft.ErrTruncated) {
				r.Error("the fetch did not get the start of the payload")
			}
		}))
		r.ok(a.SendActive(r.ctx, 1, nil, weft.Bytes(untouched)))
	})
}

var activeStallerRole = peerRole("active staller", func(ctx context.Context, ep *weft.Endpoint) error {
	fmt.Println(errors.Is(ep.SendActive(ctx, 0, nil, weft.Bytes(payload(0, large))), weft.ErrInterrupted))
	return ep.Close()
})

// Guarantee 4.
func TestPayloadGivesUpAStoppedSenderAndFailsItsSend(t *testing.T) {
	slow(t)
	for _, path := range realPaths() {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, path)
			node := r.open(weft.Config{PeerTimeout: 5 * time.Second})
			entered, failure := make(chan struct{}), make(chan error, 1)
			r.ok(node.Handle(0, func(_ context.Context, m weft.Message) {
				entered <- struct{}{}
				<-entered
				failure <- m.Err()
			}))
			_, child := r.spawnOn(node, testproc.Spec{Role: activeStallerRole})
			<-entered
			child.Stop()
			close(entered)
			r.is(<-failure, weft.ErrInterrupted, "PeerTimeout")
			child.Signal(syscall.SIGCONT)
			if child.Line() != "true" {
				r.Fatal("the send did not fail")
			}
		})
	}
}

// Guarantee 8.
func TestHandlerThatEndsItsGoroutineStillGetsLaterMessages(t *testing.T) {
	served(t, func(x *access) {
		x.ok(x.owner.Handle(0, func(ctx context.Context, m weft.Message) {
			if !m.IsCall() {
				runtime.Goexit()
			}
			mirror(ctx, m)
		}))
		for id, size := range []int{8, large, 8} {
			x.ok(x.a.SendActive(x.ctx, 0, nil, weft.Bytes(payload(id, size))))
			x.mirrors(x.a, 0, id, 100)
		}
		x.ok(errors.Join(x.owner.Handle(0, nil), x.owner.Handle(0, mirror)))
		x.mirrors(x.a, 0, 9, 100)
	})
}
