package gpu

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

const pairSize = 300 << 10

// It answers each message with a payload from a new allocation on the GPU that GIVER_GPU numbers.
var otherGPURole = rig.PeerRole("gpu-other", func(ctx context.Context, ep *weft.Endpoint) error {
	ordinal, _ := strconv.Atoi(os.Getenv("GIVER_GPU"))
	device, err := cuda.Open(ordinal)
	if err != nil {
		return err
	}
	for {
		st, err := ep.RecvMatch(ctx, rig.AnyTag, weft.Buffer{})
		if err != nil {
			return nil // That is how tests end.
		}
		m, err := device.Alloc(cuda.OnDevice, pairSize)
		if err != nil {
			return err
		}
		err = cuda.Copy(m.Buffer(), weft.Bytes(rig.Payload(int(st.Tag), pairSize)))
		err = errors.Join(err, ep.Send(ctx, st.Tag, m.Buffer()), m.Free())
		if err != nil {
			return err
		}
	}
})

// receiveFromOtherGPU requires right bytes in every message. It returns when one has been direct,
// or has been staged for another reason than that the proof was not over.
func receiveFromOtherGPU(r *rig.GPU, env ...string) weft.GPUStats {
	r.Helper()
	ep, _ := r.Spawn(otherGPURole, env...)
	in, id := r.Block("device", pairSize), 0
	r.Eventually("the proof is over", func() bool {
		id++
		r.OK(ep.Send(r.Ctx, weft.Tag(id), weft.Buffer{}))
		_, err := ep.Recv(r.Ctx, weft.Tag(id), in.Buffer)
		r.OK(err)
		in.Holds(rig.Payload(id, pairSize), "the message")
		stats := ep.Stats().GPU
		return stats.Direct > 0 || !strings.Contains(stats.NotDirect, "is not over")
	})
	return ep.Stats().GPU
}

func wantWay(r *rig.GPU, got weft.GPUStats, reason string) {
	r.Helper()
	if direct := got.Direct > 0; direct != (reason == "") || !strings.Contains(got.NotDirect, reason) {
		r.Errorf("got %+v, want the reason %q for staging", got, reason)
	}
}

func TestGPUPairIsProvedBeforeItIsTrusted(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if gputest.Real() {
			r.Skip("only the simulated driver has a peer matrix")
		}
		// This process is on GPU 0, which is the first column.
		const matrix = "WEFT_TEST_PEERS=wwwww,wwwww,awwww,ewwww,kwwww"
		reasons := []string{
			"", "", "cannot be reached", "the copy engine read a test pattern", "a kernel read a test pattern",
		}
		for ordinal, reason := range reasons {
			wantWay(r, receiveFromOtherGPU(r, matrix, "GIVER_GPU="+strconv.Itoa(ordinal)), reason)
		}

		// The result is of the pair, so another process on the same GPU is not tested again.
		wantWay(r, receiveFromOtherGPU(r, "WEFT_TEST_PEERS=wwww,wwww,wwww,wwww", "GIVER_GPU=3"), reasons[3])
	})
}

// It sends the token of an allocation, which it keeps until the test ends.
var tokenRole = rig.PeerRole("gpu-token", func(ctx context.Context, ep *weft.Endpoint) error {
	device, err := gpu.Open(0)
	if err != nil {
		return err
	}
	m, err := device.Alloc(gpu.OnDevice, pairSize)
	if err != nil {
		return err
	}
	export, err := device.Export(&m.Allocation)
	if err != nil {
		return err
	}
	err = ep.Send(ctx, 1, weft.Bytes(export.Token))
	_, _ = ep.RecvMatch(ctx, rig.AnyTag, weft.Buffer{})
	return err
})

// This test alters a token, so that the proof runs on a machine with one GPU too.
func TestGPUProofRunsOnOneGPU(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		device, err := gpu.Open(0)
		r.OK(err)
		ep, _ := r.Spawn(tokenRole)
		token := make([]byte, wire.MaxToken)
		st, err := ep.Recv(r.Ctx, 1, weft.Bytes(token))
		r.OK(err)
		seed, uuid := token[:16], token[16:32]
		openAsOfAnotherGPU := func() (a *mem.Allocation, err error) {
			_, _ = rand.Read(uuid) // It never fails.
			r.Eventually("the proof is over", func() bool {
				a, err = device.Import(token[:st.Len])
				return !errors.Is(err, mem.ErrLater)
			})
			return a, err
		}
		a, err := openAsOfAnotherGPU()
		r.OK(err)
		device.Release(a, func() {})

		seed[0]++ // Another pattern is now expected.
		_, err = openAsOfAnotherGPU()
		r.Is(err, nil, "peer access between the two GPUs is broken")
	})
}

func TestGPUEveryOtherGPUSendsRightBytes(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		all, err := libcuda.List()
		r.OK(err)
		for ordinal := range all {
			r.Logf("from GPU %d: %+v", ordinal, receiveFromOtherGPU(r, "GIVER_GPU="+strconv.Itoa(ordinal)))
		}
	})
}
