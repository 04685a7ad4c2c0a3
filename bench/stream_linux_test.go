package bench

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testnet"
)

func echoBytes(l net.Listener) error {
	conn, err := l.Accept()
	for buf := make([]byte, 64); err == nil; {
		var n int
		n, err = conn.Read(buf)
		if err == nil {
			_, err = conn.Write(buf[:n])
		}
	}
	return nil // The client reports any failure.
}

func echoHTTP(l net.Listener) error {
	return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := make([]byte, r.ContentLength)
		n, _ := io.ReadFull(r.Body, body)
		_, _ = w.Write(body[:n]) // The client checks the length.
	}))
}

// BenchmarkConn is a round trip of 8 bytes between two processes.
func BenchmarkConn(b *testing.B) {
	for _, network := range testnet.Networks() {
		b.Run("8/"+network, func(b *testing.B) {
			conn, err := testnet.Start(b, "bytes", network)(b.Context())
			ok(b, err)
			defer conn.Close()
			for buf := make([]byte, 8); b.Loop(); {
				_, err := conn.Write(buf)
				ok(b, err)
				_, err = io.ReadFull(conn, buf)
				ok(b, err)
			}
		})
	}
}

// BenchmarkHTTP is a POST whose body comes back.
func BenchmarkHTTP(b *testing.B) {
	for _, size := range []int{8, 1 << 20} {
		for _, network := range testnet.Networks() {
			b.Run(fmt.Sprintf("%d/%s", size, network), func(b *testing.B) {
				dial := testnet.Start(b, "http", network)
				client := &http.Client{Transport: &http.Transport{
					DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
				}}
				defer client.CloseIdleConnections()
				for out, in := make([]byte, size), make([]byte, size+1); b.Loop(); {
					response, err := client.Post("http://server", "", bytes.NewReader(out))
					ok(b, err)
					if n, _ := io.ReadFull(response.Body, in); n != size {
						b.Fatalf("%d bytes came back, not %d", n, size)
					}
					ok(b, response.Body.Close())
				}
			})
		}
	}
}
