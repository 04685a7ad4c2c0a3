package wefttest_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/wefttest"
)

func TestAddresses(t *testing.T) {
	inBubble(t, func(f *fixture) {
		for listen, dial := range map[string]string{
			"cache-1:7000": "Cache-1:7000", "10.0.0.1:7000": "10.0.0.1:7000", "[::1]:7000": "[0::1]:7000",
			"localhost:7001": "127.0.0.1:7001", "127.0.0.1:7002": ":7002", ":7003": "anywhere:7003", ":0": "",
			"unix:/run/a": "unix:/run/a", "unix:/run/b": "unix:/run/b",
		} {
			l := f.listen(f.server, listen)
			if dial == "" {
				dial = fmt.Sprint("localhost:", l.Addr().(*net.TCPAddr).Port)
			}
			for _, address := range []string{dial, l.Addr().String()} {
				a, b := f.Dial(f.client, address), f.Accept(l)
				if a.LocalAddr().String() != b.RemoteAddr().String() || a.RemoteAddr().String() != b.LocalAddr().String() {
					f.Fatalf("%s: the ends disagree: %v and %v", address, a, b)
				}
				f.OK(f.call(f.Ctx, a, 8))
			}
		}
		for _, taken := range []string{"cache-1:7000", ":7000", "0.0.0.0:7001", "cache-1:7003", "unix:/run/a"} {
			_, err := f.client.Listen(taken)
			f.Is(err, syscall.EADDRINUSE, taken)
		}
		_, err := f.client.Dial(f.Ctx, "cache-2:7000")
		f.Is(err, syscall.ECONNREFUSED, "cache-2:7000")
		_, err = f.client.Dial(f.Ctx, "cache-1")
		f.Is(err, nil, "missing port")
		_, err = f.client.Listen("cache-1:65536")
		f.Is(err, nil, "0 to 65535")

		stranger := wefttest.NewNetwork(f.T).Open(weft.Config{})
		_, err = stranger.Dial(f.Ctx, "cache-1:7000")
		f.Is(err, syscall.ECONNREFUSED)
	})
}

func TestClosedListenerFreesItsAddressAndAbortsTheUnaccepted(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.listen(f.server, "server:1")
		waiting := f.Dial(f.client, "server:1")
		f.OK(l.Close())
		f.lost(waiting)
		_, err := f.client.Dial(f.Ctx, "server:1")
		f.Is(err, syscall.ECONNREFUSED)
		f.listen(f.server, "server:1")
		f.OK(f.server.Close())
		_, err = f.server.Listen("server:1")
		f.Is(err, net.ErrClosed)
		f.listen(f.client, "server:1")
	})
}

func TestFullBacklogRefusesADial(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.listen(f.open(), "server:1")
		for range 4096 {
			f.Dial(f.client, "server:1")
		}
		_, err := f.client.Dial(f.Ctx, "server:1")
		f.Is(err, weft.ErrLimit, "Accept")
		f.Accept(l)
		f.Dial(f.client, "server:1")
	})
}

func TestKilledNodeIsLostAndCanBeReplaced(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.listen(f.server, "server:1")
		bystander, peer := f.Connect(f.client, f.open())
		own := f.StartRecv(f.b, rig.AnyTag, 8)
		f.SetDelay(delay)
		f.Send(f.b, 1, 1, 8)
		f.takes(0, "the kill", func() { f.Kill(f.server) })
		f.Fails(&own.Request, net.ErrClosed)
		if lost := f.server.Stats().Paths[0].Lost; lost != 0 {
			f.Fatalf("the killed node has lost %d peers", lost)
		}
		f.takes(delay, "the loss", func() {
			f.Recv(f.a, 1, 1, 8)
			f.lost(f.a)
		})
		f.Talks(bystander, peer)
		f.takes(2*delay, "a refusal", func() {
			_, err := f.client.Dial(f.Ctx, "server:1")
			f.Is(err, syscall.ECONNREFUSED)
		})
		l := f.listen(f.open(), "server:1")
		f.Kill(f.server)
		f.Talks(f.Dial(f.client, "server:1"), f.Accept(l))
	})
}

func TestCutLosesWhatIsOnItsWay(t *testing.T) {
	inBubble(t, func(f *fixture) {
		bystander, peer := f.Connect(f.open(), f.server)
		f.Send(f.a, 1, 1, 8)
		f.SetDelay(delay)
		f.Send(f.a, 1, 2, 8)
		f.Cut(f.server, f.client)
		f.takes(0, "the loss", func() {
			f.Recv(f.b, 1, 1, 8)
			f.lost(f.b, "cut")
			f.lost(f.a, "cut")
		})
		f.Talks(bystander, peer)
		f.Talks(f.Connect(f.client, f.server))
	})
}

func TestStalledNodeIsNotLost(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.listen(f.server, "server:1")
		f.SetDelay(delay)
		f.Stall(f.server)
		f.Send(f.a, 1, 1, 8)
		f.Send(f.b, 1, 2, 8)
		toServer, toClient := f.StartRecv(f.b, rig.AnyTag, 8), f.StartRecv(f.a, rig.AnyTag, 8)
		_, err := weft.WaitAny(f.within(time.Hour), &toServer.Request)
		f.Is(err, context.DeadlineExceeded)
		f.StillPending(&toClient.Request)
		f.takes(10*time.Second, "a dial", func() {
			_, err := f.client.Dial(f.Ctx, "server:1")
			f.Is(err, context.DeadlineExceeded, "HandshakeTimeout")
		})
		dialled := rig.Async(func() error {
			_, err := f.client.Dial(f.Ctx, "server:1")
			return err
		})
		synctest.Wait()

		f.Resume(f.server)
		f.takes(delay, "what was held back", func() {
			f.Got(toServer, 1, 8)
			f.Got(toClient, 2, 8)
			f.Accept(l)
		})
		f.OK(<-dialled)
	})
}

func TestStallHoldsBackACloseAndAKillEndsIt(t *testing.T) {
	inBubble(t, func(f *fixture) {
		aborted, aborter := f.Connect(f.client, f.server)
		f.Stall(f.server)
		f.Send(aborter, 1, 1, 8)
		aborter.Abort()
		f.Send(f.b, 1, 1, 8)
		rx := f.StartRecv(aborted, rig.AnyTag, 8)
		f.StillPending(&rx.Request)
		f.Kill(f.server)
		f.Fails(&rx.Request, weft.ErrPeerLost)
		f.lost(f.a)
	})
}

func TestDialThatGivesUpOnTheWayBackLeavesNoLiveEndpoint(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.listen(f.server, "server:1")
		f.SetDelay(2 * time.Second)
		_, err := f.client.Dial(f.within(3*time.Second), "server:1")
		f.Is(err, context.DeadlineExceeded)
		f.lost(f.Accept(l))
	})
}

// The bubble fails the test if a goroutine is left in it.
func TestCleanupEndsAllThatIsUnderWayAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fixture
		began := time.Now()
		t.Cleanup(func() {
			lost := f.client.Stats().Paths[0].Lost + f.server.Stats().Paths[0].Lost
			if took := time.Since(began); took != 0 || lost != 0 {
				t.Errorf("the cleanup took %v, and lost %d peers", took, lost)
			}
		})
		f = newFixture(t)
		l := f.listen(f.server, "server:1")
		forever := context.WithoutCancel(f.Ctx)
		f.OK(f.server.Handle(2, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		f.OK(f.a.SendActive(f.Ctx, 2, nil, weft.Buffer{}))
		f.StartSend(f.a, 1, 1, rig.Large)
		f.Stall(f.server)
		rig.Async(func() error { return f.call(forever, f.a, 8) })
		rig.Async(func() error { return http.Serve(l.Net(), nil) })
		rig.Async(func() error {
			_, err := f.client.Dial(forever, "server:1")
			return err
		})
		rig.Async(f.b.Close)
		synctest.Wait()
	})
}

func TestHTTPRunsInABubble(t *testing.T) {
	inBubble(t, func(f *fixture) {
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(time.Minute)
			_, _ = io.WriteString(w, "late") // The client checks it.
		})}
		l := f.listen(f.server, "web:80")
		rig.Async(func() error { return server.Serve(l.Net()) })
		f.SetDelay(delay)
		client := &http.Client{Transport: &http.Transport{DialContext: f.client.DialContext}}
		f.takes(time.Minute+4*delay, "a request", func() {
			response, err := client.Get("http://web/")
			f.OK(err)
			defer response.Body.Close() //nolint:errcheck // The body has been read.
			body, err := io.ReadAll(response.Body)
			f.OK(err)
			if string(body) != "late" {
				f.Fatalf("the body is %q", body)
			}
		})
	})
}

func TestNodesOpenNoDescriptor(t *testing.T) {
	rig.OpenFiles() // The runtime opens its own at the first look.
	before := rig.OpenFiles()
	f := newFixture(t)
	f.listen(f.server, ":0")
	f.Attach(f.a, f.Region(f.server, true, 8, rig.AllRights).Key())
	f.Talks(f.a, f.b)
	if after := rig.OpenFiles(); after != before || f.a.Path().Transport != "memory" {
		t.Fatalf("%d descriptors became %d, over %v", before, after, f.a.Path())
	}
}

// fatalRecorder keeps the message with which a test would have failed.
type fatalRecorder struct {
	testing.TB
	message chan string
}

func (r fatalRecorder) Fatal(args ...any) { r.Fatalf("%s", fmt.Sprint(args...)) }

func (r fatalRecorder) Fatalf(format string, args ...any) {
	r.message <- fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestMisuseFailsTheTest(t *testing.T) {
	inBubble(t, func(f *fixture) {
		recorder := fatalRecorder{f.T, make(chan string)}
		n := wefttest.NewNetwork(recorder)
		for want, misuse := range map[string]func(){
			"must not be negative":  func() { n.SetDelay(-1) },
			"not from this network": func() { n.Kill(f.server) },
			"Config.MaxUnmatched":   func() { n.Open(weft.Config{MaxUnmatched: -1}) },
		} {
			go misuse()
			if got := <-recorder.message; !strings.Contains(got, want) {
				f.Errorf("the test fails with %q, want %q in it", got, want)
			}
		}
	})
}
