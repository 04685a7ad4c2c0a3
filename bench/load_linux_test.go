package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testnet"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These benchmarks have the shape of a service: two processes, with a goroutine for each client in both.

const (
	largestRequest = 64 << 10
	echoID         = 1
)

func serveEach(l net.Listener, serve func(net.Conn) error) error {
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() { _ = serve(conn) }() // The client reports any failure.
	}
}

func echoStreams(l net.Listener) error {
	return serveEach(l, func(conn net.Conn) (err error) {
		for buf := make([]byte, largestRequest); err == nil; {
			var n int
			n, err = conn.Read(buf)
			if err == nil {
				_, err = conn.Write(buf[:n])
			}
		}
		return err
	})
}

func echoTags(l net.Listener) error {
	return serveEach(l, func(conn net.Conn) (err error) {
		ep, ctx := conn.(*weft.Conn).Endpoint(), context.Background()
		for buf := make([]byte, largestRequest); err == nil; {
			var st weft.Status
			st, err = ep.Recv(ctx, 0, weft.Bytes(buf))
			if err == nil {
				err = ep.Send(ctx, 0, weft.Bytes(buf[:st.Len]))
			}
		}
		return err
	})
}

// echoCalls takes the arguments of a testnet.Role.
func echoCalls(args []string) error {
	node, err := weft.Open(weft.Config{Transports: []string{strings.TrimPrefix(args[0], "weft-")}})
	if err != nil {
		return err
	}
	handleErr := node.Handle(echoID, func(ctx context.Context, m weft.Message) {
		_ = m.Reply(ctx, weft.Bytes(m.Payload())) // The caller sees any failure.
	})
	l, err := node.Listen(args[1])
	if err = errors.Join(err, handleErr); err != nil {
		return err
	}
	fmt.Println(l.Addr())
	return serveEach(l.Net(), func(net.Conn) error { return nil })
}

// startService starts a server in a role, and connects its clients. Those of "calls" share one endpoint.
func startService(b *testing.B, role, network string, clients, size int) (s testnet.Service) {
	dial, pid := testnet.StartProcess(b, role, network)
	s.CPUTime = func() time.Duration { return cpuTime(b) + testproc.CPUTime(b, pid) }
	var conn net.Conn
	for range clients {
		if conn == nil || role != "calls" {
			var err error
			conn, err = dial(b.Context())
			ok(b, err)
			opened := conn
			b.Cleanup(func() { _ = opened.Close() })
		}
		s.Requests = append(s.Requests, requester(role, conn, make([]byte, size)))
	}
	return s
}

func requester(role string, conn net.Conn, buf []byte) func() error {
	ctx := context.Background()
	switch role {
	case "tags":
		ep := conn.(*weft.Conn).Endpoint()
		return func() error {
			err := ep.Send(ctx, 0, weft.Bytes(buf))
			if err == nil {
				_, err = ep.Recv(ctx, 0, weft.Bytes(buf))
			}
			return err
		}
	case "calls":
		ep, reply := conn.(*weft.Conn).Endpoint(), make([]byte, len(buf))
		return func() error { _, err := ep.Call(ctx, echoID, nil, weft.Bytes(buf), weft.Bytes(reply)); return err }
	case "http":
		return httpRequester(conn, buf)
	}
	return func() error {
		_, err := conn.Write(buf)
		if err == nil {
			_, err = io.ReadFull(conn, buf)
		}
		return err
	}
}

func httpRequester(conn net.Conn, body []byte) func() error {
	dial := func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	client := &http.Client{Transport: &http.Transport{DialContext: dial, MaxConnsPerHost: 1}}
	return func() error {
		response, err := client.Post("http://server/", "", bytes.NewReader(body))
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, response.Body)
		return errors.Join(err, response.Body.Close())
	}
}

// BenchmarkLoad holds Weft against a socket with as many clients. Each iteration is one round of each.
func BenchmarkLoad(b *testing.B) {
	for _, c := range []struct {
		role                string
		clients, size, pace int
	}{
		{"streams", 8, 64, 0}, {"streams", 64, 64, 0}, {"streams", 1000, 64, 0},
		{"tags", 64, 64, 0}, {"tags", 1000, 64, 0},
		{"calls", 64, 64, 0}, {"calls", 1000, 64, 0},
		{"streams", 64, largestRequest, 0},
		{"streams", 64, 64, 20_000},
		{"http", 64, 64, 0},
	} {
		for _, rivals := range testnet.Rivals() {
			b.Run(fmt.Sprintf("%s/%s/clients=%d/size=%d/pace=%d", rivals[0], c.role, c.clients, c.size, c.pace),
				func(b *testing.B) {
					socketRole := "streams"
					if c.role == "http" {
						socketRole = c.role
					}
					ours := startService(b, c.role, rivals[0], c.clients, c.size)
					testnet.Compare(b, ours, startService(b, socketRole, rivals[1], c.clients, c.size), c.pace)
				})
		}
	}
}

// BenchmarkCores has a goroutine for each P send messages to itself, over an endpoint pair of its own. It reports
// their rate on one node over that on a node each. Use -cpu to choose the number of goroutines.
func BenchmarkCores(b *testing.B) {
	for _, size := range []int{64, 4 << 10, 64 << 10, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			onPaths(b, func(b *testing.B, node *weft.Node) {
				var shared, apart [][2]*weft.Endpoint
				for range runtime.GOMAXPROCS(0) {
					shared = append(shared, loop(b, node))
					own, err := weft.Open(weft.Config{Transports: []string{shared[0][0].Path().Transport}})
					ok(b, err)
					b.Cleanup(func() { _ = own.Close() })
					apart = append(apart, loop(b, own))
				}
				var rates, ratios []float64
				for b.Loop() {
					rate := messageRate(b, shared, size)
					rates, ratios = append(rates, rate), append(ratios, rate/messageRate(b, apart, size))
				}
				b.ReportMetric(quantile(rates, 0.5), "messages/s")
				b.ReportMetric(quantile(ratios, 0.5), "ratio")
				b.ReportMetric(0, "ns/op")
			})
		})
	}
}

// loop connects a node to itself.
func loop(b *testing.B, node *weft.Node) [2]*weft.Endpoint {
	l, err := node.Listen("127.0.0.1:0")
	ok(b, err)
	defer l.Close()
	near, err := node.Dial(b.Context(), l.Addr().String())
	ok(b, err)
	far, err := l.Accept(b.Context())
	ok(b, err)
	return [2]*weft.Endpoint{near, far}
}

// messageRate runs a goroutine on each pair for a tenth of a second.
func messageRate(b *testing.B, pairs [][2]*weft.Endpoint, size int) (rate float64) {
	const period, between = 100 * time.Millisecond, 16
	ctx, began, counts := b.Context(), time.Now(), make([]int, len(pairs))
	var tasks errgroup.Group
	for i, pair := range pairs {
		tasks.Go(func() (err error) {
			var send weft.Request
			out, in, sent := weft.Bytes(make([]byte, size)), weft.Bytes(make([]byte, size)), 0
			for ; err == nil && (sent%between != 0 || time.Since(began) < period); sent++ {
				err = pair[0].StartSend(&send, 0, out)
				if err == nil {
					_, err = pair[1].Recv(ctx, 0, in)
				}
				if err == nil {
					_, err = send.Wait(ctx)
				}
			}
			counts[i] = sent
			return err
		})
	}
	ok(b, tasks.Wait())
	for _, count := range counts {
		rate += float64(count) / time.Since(began).Seconds()
	}
	return rate
}
