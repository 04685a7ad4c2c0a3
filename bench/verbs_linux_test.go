package bench

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ffi"
)

// BenchmarkNullVerbs measures Weft's own cost for an 8-byte message over verbs, on a device that does next to
// nothing. The time of an operation covers both ends, and a burst also reports the sender's share.
func BenchmarkNullVerbs(b *testing.B) {
	file := filepath.Join(b.TempDir(), "libibverbs.so")
	out, err := exec.Command("cc", "-shared", "-fPIC", "-O2", "-o", file, "testdata/null.c").CombinedOutput()
	if err != nil {
		b.Skipf("it needs a C compiler and libibverbs's headers: %v\n%s", err, out)
	}
	b.Setenv("WEFT_LIBIBVERBS", file)
	library, err := ffi.Open(file)
	if err != nil {
		b.Skip(err)
	}
	// Each end has a node, so that the sender's completions are taken by its own calls.
	ctx := context.Background()
	var nodes [2]*weft.Node
	for i := range nodes {
		nodes[i], err = weft.Open(weft.Config{Transports: []string{"verbs"}})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _ = nodes[i].Close() })
	}
	listener, err := nodes[0].Listen("127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	from, err := nodes[1].Dial(ctx, listener.Addr().String())
	if err != nil {
		b.Fatal(err)
	}
	to, err := listener.Accept(ctx)
	if err != nil {
		b.Fatal(err)
	}
	defer from.Abort()
	defer to.Abort()
	buf, calls := weft.Bytes(make([]byte, 8)), library.Find("null_calls")
	// Each message is a work request of its own. In a burst of over 16 they would share packets.
	for _, burst := range []int{1, 8} {
		b.Run(fmt.Sprint("burst-of-", burst), func(b *testing.B) {
			b.ReportAllocs()
			var sending time.Duration
			before, base := calls.Call(), time.Now()
			for sent := 0; sent < b.N; sent += burst {
				var sendErr, recvErr error
				if burst > 1 {
					sending -= time.Since(base)
				}
				for i := 0; i < burst && sendErr == nil; i++ {
					sendErr = from.Send(ctx, 1, buf)
				}
				if burst > 1 {
					sending += time.Since(base)
				}
				for i := 0; i < burst && sendErr == nil && recvErr == nil; i++ {
					_, recvErr = to.Recv(ctx, 1, buf)
				}
				if sendErr != nil || recvErr != nil {
					b.Fatal(errors.Join(sendErr, recvErr))
				}
			}
			b.ReportMetric(float64(calls.Call()-before)/float64(b.N), "C-calls/op")
			if burst > 1 {
				b.ReportMetric(float64(sending)/float64(b.N), "send-ns/op")
			}
		})
	}
}
