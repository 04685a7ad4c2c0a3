package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weftcomm/weft/internal/testing/testnet"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func Example() {
	main()
	// Output:
	// call: SERVING
	// stream: SERVING
	// stream: NOT_SERVING
}

type echo struct {
	testpb.UnimplementedBenchmarkServiceServer
}

func (echo) UnaryCall(_ context.Context, r *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: r.GetPayload()}, nil
}

func TestMain(m *testing.M) {
	testproc.Serve(map[string]func([]string) error{"echo": testnet.Role(func(l net.Listener) error {
		server := grpc.NewServer()
		testpb.RegisterBenchmarkServiceServer(server, echo{})
		return server.Serve(l)
	})})
	m.Run()
}

// connect returns a function that has a second process echo a payload.
func connect(tb testing.TB, network string) (call func(body []byte) []byte) {
	tb.Helper()
	return connectBy(tb, testnet.Start(tb, "echo", network))
}

func connectBy(tb testing.TB, dial testnet.Dial) (call func(body []byte) []byte) {
	tb.Helper()
	conn, err := grpc.NewClient("passthrough:///server", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx) }))
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = conn.Close() })
	client := testpb.NewBenchmarkServiceClient(conn)
	return func(body []byte) []byte {
		response, err := client.UnaryCall(tb.Context(), &testpb.SimpleRequest{Payload: &testpb.Payload{Body: body}})
		if err != nil {
			tb.Error(err)
		}
		return response.GetPayload().GetBody()
	}
}

func TestConcurrentCallsBetweenProcesses(t *testing.T) {
	for _, network := range testnet.Networks() {
		call := connect(t, network)
		var wg sync.WaitGroup
		for caller := range 8 {
			wg.Go(func() {
				for size := 1; size < 1<<19; size *= 3 {
					if body := bytes.Repeat(fmt.Append(nil, caller, size), size); !bytes.Equal(call(body), body) {
						t.Errorf("on %s, %d bytes came back changed", network, len(body))
					}
				}
			})
		}
		wg.Wait()
	}
}

func BenchmarkGRPC(b *testing.B) {
	for _, size := range []int{8, 1 << 20} {
		for _, network := range testnet.Networks() {
			b.Run(fmt.Sprintf("%d/%s", size, network), func(b *testing.B) {
				call, body := connect(b, network), make([]byte, size)
				for call(body); b.Loop(); {
					call(body)
				}
			})
		}
	}
}

// BenchmarkClients holds Weft against a socket, with 64 clients that each have a connection.
func BenchmarkClients(b *testing.B) {
	for _, rivals := range testnet.Rivals() {
		b.Run(rivals[0], func(b *testing.B) {
			var services [2]testnet.Service
			for i, network := range rivals {
				dial := testnet.Start(b, "echo", network)
				for range 64 {
					call, body := connectBy(b, dial), make([]byte, 64)
					services[i].Requests = append(services[i].Requests, func() error { call(body); return nil })
				}
			}
			testnet.Compare(b, services[0], services[1], 0)
		})
	}
}
