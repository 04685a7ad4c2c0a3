package host

import (
	"errors"
	"log/slog"
	"runtime"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

func TestOnlyALostPeerIsWarnedOf(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		log := new(rig.Log)
		client, server := r.Open(weft.Config{}), r.Open(weft.Config{Logger: log.Logger()})
		leaves, left := r.Join(client, server)
		aborts, lost := r.Join(client, server)
		_, dropped := r.Join(client, server)
		lost.SetName("rank 3")
		r.OK(leaves.Close())
		aborts.Abort()
		dropped.Abort()
		r.Eventually("both have ended", func() bool { return left.Err() != nil && lost.Err() != nil })
		r.OK(server.Close())
		r.Logged(log, 1, "WARN", "a peer is lost", "rank 3 at", "its process ended")
		r.Logged(log, 1, "DEBUG", "a peer has closed", left.String())
		r.Logged(log, 2)
	})
}

func TestRefusalsAreLoggedWithinALimit(t *testing.T) {
	r, log := rig.New(t, ""), new(rig.Log)
	server := r.Open(weft.Config{Logger: log.Logger()})
	l := r.Listen(server)
	const probes = 30
	for range probes {
		r.OK(r.RawDial(l).Close())
	}
	r.Eventually("the probes are refused", func() bool { return server.Stats().Refused["protocol"] == probes })
	_, err := r.Open(weft.Config{Secret: rig.Secret}).Dial(r.Ctx, l.Addr().String())
	r.Is(err, weft.ErrCredentials)
	r.OK(wire.WriteRecord(r.RawDial(l), wire.Record{Hello: &wire.Hello{OldestVersion: 98, NewestVersion: 99}}))
	r.Eventually("the others are refused", func() bool {
		refused := server.Stats().Refused
		return refused["credentials"] == 1 && refused["protocol"] == probes+1
	})
	r.OK(server.Close())
	r.Logged(log, 10, "DEBUG", "refused (protocol)")
	r.Logged(log, 1, "WARN", "refused (credentials)", "WEFT_SECRET", l.Addr().String())
	r.Logged(log, 1, "WARN", "upgrade both")
	r.Logged(log, 12)
}

func TestPathThatOneSideRulesOutIsNoWarning(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs shared memory")
	}
	r, ableLog, limitedLog := rig.New(t, ""), new(rig.Log), new(rig.Log)
	able := r.Open(weft.Config{Logger: ableLog.Logger()})
	limited := r.Open(weft.Config{Logger: limitedLog.Logger(), Transports: []string{"tcp"}})
	r.Join(able, limited)
	r.OK(errors.Join(able.Close(), limited.Close()))
	r.Logged(ableLog, 1, "INFO", "passed over", "path=shm", "on the peer")
	r.Logged(ableLog, 0, "WARN")
	r.Logged(limitedLog, 0, "passed over")
}

// writerFunc is an io.Writer that calls a function for each write.
type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

func TestLoggerMayBlockAndUseItsNode(t *testing.T) {
	r := rig.New(t, "")
	var server *weft.Node
	entered, resume := make(chan struct{}), make(chan struct{})
	server = r.Open(weft.Config{Logger: slog.New(slog.NewTextHandler(writerFunc(func() {
		server.Stats() // It takes the node's lock, and each endpoint's.
		close(entered)
		select {
		case <-resume:
		case <-r.Ctx.Done():
		}
	}), &slog.HandlerOptions{Level: slog.LevelWarn}))})
	client := r.Open(weft.Config{})
	a, _ := r.Join(client, server)
	a.Abort()
	<-entered
	r.Talks(r.Join(client, server))

	closed := rig.Async(server.Close)
	select {
	case <-closed:
		t.Fatal("Close returned while its logger was running")
	case <-r.Soon().Done():
	}
	close(resume)
	r.OK(<-closed)
}

func TestFallbackFromStripesIsLoggedOnce(t *testing.T) {
	r, log := rig.New(t, "tcp"), new(rig.Log)
	receiver := r.Open(weft.Config{Logger: log.Logger(), Stripes: 2})
	a, b := r.Join(r.Open(weft.Config{Stripes: 2}), receiver)
	awaitStripes(r, a, b)
	p := rig.Payload(7, rig.Large)
	r.Eventually("several fallbacks", func() bool {
		receive := r.StartRecv(b, rig.AnyTag, rig.Large)
		r.OK(a.Send(r.Ctx, 1, weft.Vector(p[:5], p[5:])))
		r.Got(receive, 7, rig.Large)
		return b.Stats().Stripes.Fallbacks > 1
	})
	r.OK(receiver.Close())
	r.Logged(log, 1, "INFO", "did not use the stripes")
}
