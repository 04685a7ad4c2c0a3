package conformance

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
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestPayloadHasTheBytesAtAnySize(t *testing.T) {
	served(t, func(x *rig.Access) {
		stored := make(chan []byte, 1)
		x.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) {
			again := make([]byte, m.Len())
			if p := m.Payload(); m.Err() != nil || m.Fetch(ctx, weft.Bytes(again)) != nil || !bytes.Equal(p, again) {
				x.Errorf("a payload of %d bytes differs from its fetch, or failed: %v", m.Len(), m.Err())
			}
			stored <- bytes.Clone(m.Payload())
		}))
		for id, size := range []int{0, 8, rig.Eager, rig.Eager + 1, rig.Large, 20 << 20, 8} {
			x.OK(x.A.SendActive(x.Ctx, 0, nil, weft.Bytes(rig.Payload(id, size))))
			x.Same("the payload", <-stored, rig.Payload(id, size))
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
	rig.OnEveryPath(t, func(r *rig.Rig) {
		log := make(lockedLog, 4)
		server := r.Open(weft.Config{Logger: slog.New(slog.NewTextHandler(log, nil))})
		a, _ := r.Join(r.Open(weft.Config{}), server)
		r.OK(server.Handle(0, func(ctx context.Context, m weft.Message) {
			if m.Payload() != nil || m.IsCall() && (!errors.Is(m.Err(), weft.ErrLimit) || m.Reply(ctx, weft.Buffer{}) != nil) {
				r.Errorf("the handler got a payload, or the error %v", m.Err())
			}
		}))
		_, err := a.Call(r.Ctx, 0, nil, weft.Bytes(untouched), weft.Buffer{})
		r.Is(err, weft.ErrLimit, "1 GiB", "Fetch")
		r.Is(a.SendActive(r.Ctx, 0, nil, weft.Bytes(untouched)), weft.ErrLimit, "1 GiB")
		if line := <-log; !strings.Contains(line, "nil Payload") || len(log) > 0 {
			r.Fatalf("the log has %q and %d more lines; only the handler that ignored the error belongs there", line, len(log))
		}

		// A handler that goes on to Fetch takes any size.
		r.OK(server.Handle(1, func(ctx context.Context, m weft.Message) {
			if m.Payload() != nil || !errors.Is(m.Fetch(ctx, weft.Bytes(make([]byte, rig.Large))), weft.ErrTruncated) {
				r.Error("the fetch did not get the start of the payload")
			}
		}))
		r.OK(a.SendActive(r.Ctx, 1, nil, weft.Bytes(untouched)))
	})
}

var activeStallerRole = rig.PeerRole("active staller", func(ctx context.Context, ep *weft.Endpoint) error {
	fmt.Println(errors.Is(ep.SendActive(ctx, 0, nil, weft.Bytes(rig.Payload(0, rig.Large))), weft.ErrInterrupted))
	return ep.Close()
})

// Guarantee 4.
func TestPayloadGivesUpAStoppedSenderAndFailsItsSend(t *testing.T) {
	rig.Slow(t)
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{PeerTimeout: 5 * time.Second})
		entered, failure := make(chan struct{}), make(chan error, 1)
		r.OK(node.Handle(0, func(_ context.Context, m weft.Message) {
			entered <- struct{}{}
			<-entered
			failure <- m.Err()
		}))
		_, child := r.SpawnOn(node, testproc.Spec{Role: activeStallerRole})
		<-entered
		child.Stop()
		close(entered)
		r.Is(<-failure, weft.ErrInterrupted, "PeerTimeout")
		child.Signal(syscall.SIGCONT)
		if child.Line() != "true" {
			r.Fatal("the send did not fail")
		}
	})
}

// Guarantee 8.
func TestHandlerThatEndsItsGoroutineStillGetsLaterMessages(t *testing.T) {
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) {
			if !m.IsCall() {
				runtime.Goexit()
			}
			mirror(ctx, m)
		}))
		for id, size := range []int{8, rig.Large, 8} {
			x.OK(x.A.SendActive(x.Ctx, 0, nil, weft.Bytes(rig.Payload(id, size))))
			mirrors(x.Rig, x.A, 0, id, 100)
		}
		x.OK(errors.Join(x.Owner.Handle(0, nil), x.Owner.Handle(0, mirror)))
		mirrors(x.Rig, x.A, 0, 9, 100)
	})
}
