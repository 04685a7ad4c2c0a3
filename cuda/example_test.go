package cuda_test

import (
	"context"
	"errors"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
)

// A server lets a peer put blocks into its GPU, and runs a kernel on each as its
// signal comes, with no wait on the host.
func ExampleStream_Enqueue() {
	_ = func(ctx context.Context, node *weft.Node, ep *weft.Endpoint, gpu *cuda.Device, consume *cuda.Kernel) error {
		const blocks, blockSize = 16, 1 << 20
		m, err := gpu.Alloc(cuda.OnDevice, blocks*blockSize)
		if err != nil {
			return err
		}
		data, dataErr := node.Register(m.Buffer(), weft.CanWrite)
		count, countErr := node.Allocate(8, weft.CanAtomic)
		stream, streamErr := gpu.NewStream()
		if err := errors.Join(dataErr, countErr, streamErr); err != nil {
			return err
		}
		err = ep.Send(ctx, 0, weft.Vector(data.Key(), count.Key()))
		for i := uint64(0); i < blocks && err == nil; i++ {
			err = errors.Join(
				stream.Enqueue(ctx, cuda.WaitUntil(count, 0, weft.Condition{Is: weft.Greater, Value: i, From: ep})),
				stream.Launch(ctx, consume, 1024, 256, uint64(m.Pointer())+i*blockSize))
		}
		return errors.Join(err, stream.Sync(ctx), stream.Close(), count.Close(), data.Close(), m.Free())
	}
}
