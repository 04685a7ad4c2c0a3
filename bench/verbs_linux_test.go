package bench

import (
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ffi"
)

// BenchmarkNullVerbs is Weft's own cost for an 8-byte message over verbs, at both ends
// together, on a device that does next to nothing.
func BenchmarkNullVerbs(b *testing.B) {
	file := filepath.Join(b.TempDir(), "libibverbs.so")
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-O2", "-o", file, "testdata/null.c").CombinedOutput(); err != nil {
		b.Skipf("it needs a C compiler and libibverbs's headers: %v\n%s", err, out)
	}
	b.Setenv("WEFT_LIBIBVERBS", file)
	library, err := ffi.Open(file)
	if err != nil {
		b.Skip(err)
	}
	// Both endpoints are of one node, whose lock keeps the device to one thread.
	ctx := context.Background()
	node, err := weft.Open(weft.Config{Transports: []string{"verbs"}})
	if err != nil {
		b.Fatal(err)
	}
	defer node.Close()
	listener, err := node.Listen("127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	from, err := node.Dial(ctx, listener.Addr().String())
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
	for name, burst := range map[string]int{"one": 1, "burst-of-32": 32} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			before := calls.Call()
			for sent := 0; sent < b.N; sent += burst {
				var sendErr, recvErr error
				for i := 0; i < burst && sendErr == nil; i++ {
					sendErr = from.Send(ctx, 1, buf)
				}
				for i := 0; i < burst && sendErr == nil && recvErr == nil; i++ {
					_, recvErr = to.Recv(ctx, 1, buf)
				}
				if sendErr != nil || recvErr != nil {
					b.Fatal(errors.Join(sendErr, recvErr))
				}
			}
			b.ReportMetric(float64(calls.Call()-before)/float64(b.N), "C-calls/op")
		})
	}
}
