package cuda_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// connected returns a node that has dialled itself, and the two ends.
func connected(ctx context.Context) (node *weft.Node, a, b *weft.Endpoint) {
	node = must(weft.Open(weft.Config{}))
	listener := must(node.Listen("127.0.0.1:0"))
	return node, must(node.Dial(ctx, listener.Addr().String())), must(listener.Accept(ctx))
}

// A message from a slice is received into a GPU's memory.
func ExampleDevice_Alloc() {
	ctx := context.Background()
	node, a, b := connected(ctx)
	defer node.Close()
	memory := must(must(cuda.Open(0)).Alloc(cuda.OnDevice, 64))

	check(a.Send(ctx, 0, weft.Bytes([]byte("on the GPU"))))
	status := must(b.Recv(ctx, 0, memory.Buffer()))

	text := make([]byte, status.Len)
	check(cuda.Copy(weft.Bytes(text), memory.Slice(0, status.Len)))
	fmt.Printf("%s\n", text)
	check(memory.Free())
}

// The pointer would usually come from another CUDA library.
func ExampleWrap() {
	theirs := must(must(cuda.Open(0)).Alloc(cuda.OnDevice, 4096))

	part := must(cuda.Wrap(theirs.Pointer()+1024, 512))
	fmt.Println(part.Len(), "bytes of", part.Kind())
	check(theirs.Free())
}

// A stream waits for a peer's put into its GPU, and then sends the bytes back. A kernel
// that is launched between the two would see them, with no wait on the host.
func ExampleStream_Enqueue() {
	ctx := context.Background()
	node, peer, ep := connected(ctx)
	defer node.Close()
	gpu := must(cuda.Open(0))
	memory, stream := must(gpu.Alloc(cuda.OnDevice, 7)), must(gpu.NewStream())
	data, count := must(node.Register(memory.Buffer(), weft.CanWrite)), must(node.Allocate(8, weft.CanAtomic))

	check(stream.Enqueue(ctx, cuda.WaitUntil(count, 0, weft.Condition{Is: weft.Greater, Value: 0, From: ep})))
	check(stream.Enqueue(ctx, cuda.Send(ep, 0, memory.Buffer())))

	signal := weft.Signal{In: must(peer.Attach(ctx, count.Key())), Value: 1}
	check(must(peer.Attach(ctx, data.Key())).PutSignal(ctx, 0, weft.Bytes([]byte("ordered")), signal))
	text := make([]byte, 7)
	must(peer.Recv(ctx, 0, weft.Bytes(text)))
	fmt.Printf("%s\n", text)

	check(errors.Join(stream.Sync(ctx), stream.Close(), count.Close(), data.Close(), memory.Free()))
}
