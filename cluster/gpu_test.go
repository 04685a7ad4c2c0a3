package cluster_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// onGPU puts before in GPU memory, gives that to call, and checks that it then holds after.
func onGPU(d *cuda.Device, before, after []byte, call func(weft.Buffer) error) (err error) {
	m, err := d.Alloc(cuda.OnDevice, len(before))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Free()) }()
	got := make([]byte, len(after))
	buf := m.Buffer()
	err = errors.Join(cuda.Copy(buf, weft.Bytes(before)), call(buf), cuda.Copy(weft.Bytes(got), buf))
	if err != nil {
		return err
	}
	if !bytes.Equal(got, after) {
		return fmt.Errorf("the %d bytes differ", len(after))
	}
	return nil
}

func TestGPUCollectivesCarryTheirData(t *testing.T) {
	gputest.Need(t)
	d, err := cuda.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	const size, root = 5, 3 // so that parts wrap around the buffer
	for _, path := range paths() {
		t.Run(path, func(t *testing.T) {
			ctx := patient(t)
			succeed(t, start(t, path, size), func(j *cluster.Job) error {
				for _, n := range []int{5, 300_001} {
					broadcast := func(b weft.Buffer) error { return j.Broadcast(ctx, root, b) }
					if err := onGPU(d, pattern(j.Rank(), n), pattern(root, n), broadcast); err != nil {
						return fmt.Errorf("broadcast: %w", err)
					}
					mine, all := make([]byte, n*size), pattern(9, n*size)
					copy(mine[j.Rank()*n:], all[j.Rank()*n:][:n])
					if err := onGPU(d, mine, all, func(b weft.Buffer) error { return j.AllGather(ctx, b) }); err != nil {
						return fmt.Errorf("all-gather: %w", err)
					}
				}
				return j.Close()
			})
		})
	}
}
