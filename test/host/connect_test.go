package host

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

// Guarantee 9.
func TestPathSaysWhatWasPassedOver(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs two transports")
	}
	r := rig.New(t, "")
	a, b := r.Pair()
	if p := a.Path(); p.Transport != "shm" || len(p.PassedOver) != 0 || p.EagerLimit != rig.Eager {
		t.Fatalf("by default the path is %v", p)
	}
	r.Talks(a, b)
	if got := a.Stats(); got != (weft.Stats{Rendezvous: 1, BytesSent: rig.Large, Received: 1, BytesReceived: 8}) {
		t.Fatalf("stats are %+v", got)
	}

	a, b = r.Join(r.Open(weft.Config{}), r.Open(weft.Config{Transports: []string{"tcp"}}))
	for ep, side := range map[*weft.Endpoint]string{a: "on the peer", b: "on this side"} {
		p := ep.Path()
		want := weft.Transport{Name: "shm", Reason: side + ", it is not listed in Config.Transports"}
		if p.Transport != "tcp" || len(p.PassedOver) != 3 || p.PassedOver[0] != want {
			t.Fatalf("the path is %v", p)
		}
	}

	l := r.Listen(r.Open(weft.Config{Transports: []string{"tcp"}}))
	_, err := r.Open(weft.Config{Transports: []string{"shm"}}).Dial(r.Ctx, l.Addr().String())
	r.Is(err, errors.ErrUnsupported, "this side offers [shm]", "the peer offers [tcp]")
	_, err = l.Accept(r.Soon())
	r.Is(err, context.DeadlineExceeded)
}

func TestListenerRefusesABadHelloWithItsReason(t *testing.T) {
	r := rig.New(t, "")
	l := r.Listen(r.Open(weft.Config{}))
	for want, hello := range map[string]wire.Hello{
		"2 to 2 and the other 7 to 9": {OldestVersion: 7, NewestVersion: 9},
		"credit for 0 messages":       {OldestVersion: 1, NewestVersion: 9},
		"offers 17 transports":        {OldestVersion: 2, NewestVersion: 2, Offers: make([]wire.Offer, 17)},
	} {
		conn := r.RawDial(l)
		r.OK(wire.WriteRecord(conn, wire.Record{Hello: &hello}))
		answer, err := wire.ReadRecord(conn)
		r.OK(err)
		if !strings.Contains(answer.Failure, want) {
			t.Errorf("the refusal is %q, want %q", answer.Failure, want)
		}
	}
}

func TestDialNamesWhatIsWrongWithTheServer(t *testing.T) {
	r := rig.New(t, "")
	foreign, err := new(net.ListenConfig).Listen(r.Ctx, "tcp", "127.0.0.1:0")
	r.OK(err)
	address := foreign.Addr().String()
	node := r.Open(weft.Config{})

	served := rig.Async(func() error {
		conn, err := foreign.Accept()
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "SSH-2.0-x\r\n")
		_, _ = io.Copy(io.Discard, conn)
		return nil
	})
	_, err = node.Dial(r.Ctx, address)
	r.Is(err, nil, address, "does not speak Weft")
	r.OK(<-served)

	// From here on it says nothing.
	_, err = node.Dial(r.Soon(), address)
	r.Is(err, context.DeadlineExceeded)
	_, err = r.Open(weft.Config{HandshakeTimeout: rig.Moment}).Dial(r.Ctx, address)
	r.Is(err, context.DeadlineExceeded)
	dialling := rig.Async(func() error { _, err := node.Dial(r.Ctx, address); return err })
	<-r.Soon().Done()
	r.OK(node.Close())
	r.Is(<-dialling, net.ErrClosed)

	r.OK(foreign.Close())
	node = r.Open(weft.Config{})
	_, err = node.Dial(r.Ctx, address)
	r.Is(err, syscall.ECONNREFUSED, address)
	_, err = node.Dial(r.Ctx, "127.0.0.1")
	r.Is(err, nil, "missing port")
}

// lateContext ends a moment after its deadline, as any context may on a busy machine.
type lateContext struct{ context.Context }

func (lateContext) Deadline() (time.Time, bool) { return time.Now(), true }

func TestDialThatRunsOutOfTimeGivesItsContextsError(t *testing.T) {
	r := rig.New(t, "")
	node := r.Open(weft.Config{})
	_, err := node.Dial(lateContext{r.Soon()}, r.Listen(node).Addr().String())
	r.Is(err, context.DeadlineExceeded, context.DeadlineExceeded.Error())
}

func TestEndpointThatMissesABetterPathCountsAsDemoted(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs shared memory")
	}
	r := rig.New(t, "")
	able := r.Open(weft.Config{Transports: []string{"shm", "tcp"}})
	limited := r.Open(weft.Config{Transports: []string{"tcp"}})
	a, b := r.Join(able, limited)
	if mine, theirs := r.Totals(able, a).Demoted, r.Totals(limited, b).Demoted; mine != 1 || theirs != 0 {
		t.Fatalf("%d are demoted on the side that has shared memory, and %d on the other", mine, theirs)
	}
}
