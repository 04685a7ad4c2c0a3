package rig

import (
	"testing"
	"time"

	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// Streams is a rig that tests one sort of CUDA stream.
type Streams struct {
	*GPU
	Sort   string
	Kernel *cuda.Kernel
	raw    libcuda.Kernel // It is the same kernel, as another library sees it.
}

// OnStreams runs a test once for each of the sorts, which come from StreamSorts.
func OnStreams(t *testing.T, sorts []string, test func(*Streams)) {
	t.Helper()
	for _, sort := range sorts {
		t.Run(sort, func(t *testing.T) {
			OnGPU(t, func(g *GPU) {
				r := &Streams{GPU: g, Sort: sort}
				var err error
				r.Kernel, err = r.Device.LoadKernel(r.Ctx, gputest.SlowAdd, "slow_add")
				r.OK(err)
				r.Foreign.Do(func() (err error) { r.raw, err = libcuda.LoadKernel(gputest.SlowAdd, "slow_add"); return err })
				test(r)
			})
		})
	}
}

// StreamSorts names the streams of NewStream, AdoptStream and WrapStream.
var StreamSorts = []string{"own", "adopted", "wrapped"}

// Stream is a stream of its rig's sort.
type Stream struct {
	*cuda.Stream
	r      *Streams
	Handle libcuda.Stream // It is 0 for a stream that Weft has made.
}

// Stream opens a stream that is closed when the test ends.
func (r *Streams) Stream() *Stream {
	r.Helper()
	s := &Stream{r: r}
	var err error
	switch r.Sort {
	case "own":
		s.Stream, err = r.Device.NewStream()
	case "adopted":
		s.Handle = r.Foreign.Stream()
		s.Stream, err = r.Device.AdoptStream(uintptr(s.Handle))
	default:
		s.Handle = r.Foreign.Stream()
		s.Stream, err = r.Device.WrapStream(uintptr(s.Handle))
	}
	r.OK(err)
	r.Cleanup(func() { _ = s.Close() })
	return s
}

// Add launches slow_add as the sort of stream is meant to be given work.
func (s *Stream) Add(dst, src *Block, n byte, delay time.Duration) (err error) {
	r, args := s.r, []uint64{dst.Pointer(), src.Pointer(), uint64(dst.Len()), uint64(n), uint64(delay)}
	switch r.Sort {
	case "own":
		return s.Launch(r.Ctx, r.Kernel, 1, 256, args...)
	case "adopted":
		return s.Do(r.Ctx, func(handle uintptr) error { return libcuda.Stream(handle).Launch(r.raw, 1, 256, args...) })
	}
	r.Foreign.Do(func() error { return s.Handle.Launch(r.raw, 1, 256, args...) })
	return nil
}
