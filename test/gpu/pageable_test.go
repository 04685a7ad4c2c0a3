package gpu

import (
	"bytes"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// BenchmarkGPUPageableCopy copies a plain slice within one process, by the driver and by cuda.Copy.
// bench/gpu.sh holds transfers between processes against the driver's rate.
func BenchmarkGPUPageableCopy(b *testing.B) {
	if !gputest.Real() {
		b.Skip("it needs a real GPU")
	}
	const size = 64 << 20
	driver, plain := gputest.Foreign(b), bytes.Repeat([]byte{1}, size)
	address := driver.Alloc(size)
	defer driver.Free(address)
	m, err := cuda.Wrap(address, size)
	if err != nil {
		b.Fatal(err)
	}
	measure := func(name string, move func() error) {
		b.Run(name, func(b *testing.B) {
			err := move() // The first copy sets up the staging memory.
			for b.Loop() && err == nil {
				err = move()
			}
			if err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(float64(b.N)*(size>>20)/b.Elapsed().Seconds(), "MiB/s")
		})
	}
	measure("driver/up", func() error { driver.Upload(address, plain); return nil })
	measure("driver/down", func() error {
		driver.Call("cuMemcpyDtoH_v2", mem.AddressOf(plain), address, size)
		return nil
	})
	measure("weft/up", func() error { return cuda.Copy(m.Buffer(), weft.Bytes(plain)) })
	measure("weft/down", func() error { return cuda.Copy(weft.Bytes(plain), m.Buffer()) })
}
