package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/weftcomm/weft"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// connected returns a node that has dialled itself, and the two ends.
func connected() (node *weft.Node, a, b *weft.Endpoint) {
	node, err := weft.Open(weft.Config{})
	check(err)
	listener, err := node.Listen("127.0.0.1:0")
	check(err)
	a, err = node.Dial(context.Background(), listener.Addr().String())
	check(err)
	b, err = listener.Accept(context.Background())
	check(err)
	return node, a, b
}

// The high bits of a tag can name a channel, and the low bits carry a value.
func ExampleMatch() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	const logs, replies weft.Tag = 1 << 32, 2 << 32
	check(a.Send(ctx, logs|1, weft.Buffer{}))
	check(a.Send(ctx, replies|42, weft.Buffer{}))

	status, err := b.RecvMatch(ctx, weft.Match{Tag: replies, Ignore: 1<<32 - 1}, weft.Buffer{})
	check(err)
	fmt.Println("reply", uint32(status.Tag))
	// Output: reply 42
}

func ExampleVector() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	check(a.Send(ctx, 0, weft.Vector([]byte("GET "), []byte("/index"))))

	verb, path := make([]byte, 3), make([]byte, 20)
	status, err := b.Recv(ctx, 0, weft.Vector(verb, path))
	check(err)
	fmt.Printf("%q %q\n", verb, path[:status.Len-len(verb)])
	// Output: "GET" " /index"
}

// Two sides that both send a large message first would wait for each other, so
// each starts its receive before it sends.
func ExampleRequest() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	var atA, atB weft.Request
	check(a.StartRecv(&atA, weft.Match{Tag: 1}, weft.Bytes(make([]byte, 1<<20))))
	check(b.StartRecv(&atB, weft.Match{Tag: 1}, weft.Bytes(make([]byte, 1<<20))))
	check(a.Send(ctx, 1, weft.Bytes(make([]byte, 1<<20))))
	check(b.Send(ctx, 1, weft.Bytes(make([]byte, 1<<19))))
	check(weft.WaitAll(ctx, &atA, &atB))

	status, _ := atA.Wait(ctx)
	fmt.Println(status.Len)
	// Output: 524288
}

func ExampleWaitAny() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	var data, stop weft.Request
	check(b.StartRecv(&data, weft.Match{Tag: 1}, weft.Bytes(make([]byte, 100))))
	check(b.StartRecv(&stop, weft.Match{Tag: 2}, weft.Buffer{}))
	check(a.Send(ctx, 2, weft.Buffer{}))

	first, err := weft.WaitAny(ctx, &data, &stop)
	check(err)
	data.Cancel()
	_, err = data.Wait(ctx)
	fmt.Println(first, errors.Is(err, context.Canceled))
	// Output: 1 true
}

func ExampleEndpoint_Recv_truncated() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	check(a.Send(ctx, 0, weft.Bytes([]byte("a long message"))))
	buf := make([]byte, 6)
	status, err := b.Recv(ctx, 0, weft.Bytes(buf))
	fmt.Printf("%v: %q of %d bytes\n", errors.Is(err, weft.ErrTruncated), buf, status.Len)
	// Output: true: "a long" of 14 bytes
}

// The owner hands out a key, and then only waits. The peer writes a record and
// counts it in one call.
func ExampleRegion() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	region, err := node.Allocate(4096, weft.CanWrite|weft.CanAtomic)
	check(err)
	defer region.Close()
	key := region.Key() // plain bytes, to be sent by any means

	remote, err := a.Attach(ctx, key)
	check(err)
	check(remote.PutSignal(ctx, 8, weft.Bytes([]byte("record")), weft.Signal{Offset: 0, Value: 1, Add: true}))

	_, err = region.WaitUntil(ctx, 0, weft.Condition{Is: weft.GreaterOrEqual, Value: 1})
	check(err)
	fmt.Printf("%s\n", region.Bytes()[8:14])
	fmt.Println(errors.Is(remote.Get(ctx, 8, weft.Bytes(make([]byte, 6))), weft.ErrAccess))
	// Output:
	// record
	// true
}

func ExampleRemote_GetBatch() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	region, err := node.Register(weft.Bytes([]byte("warp and weft")), weft.CanRead)
	check(err)
	defer region.Close()
	remote, err := a.Attach(ctx, region.Key())
	check(err)

	first, second := make([]byte, 4), make([]byte, 4)
	check(remote.GetBatch(ctx, []weft.Block{{Offset: 9, Buffer: weft.Bytes(first)}, {Offset: 0, Buffer: weft.Bytes(second)}}))
	fmt.Printf("%s %s\n", first, second)
	// Output: weft warp
}

// A word that is 0 when free makes a lock that any peer can take.
func ExampleRemote_FetchAtomic() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	region, err := node.Allocate(8, weft.CanAtomic)
	check(err)
	defer region.Close()
	remote, err := a.Attach(ctx, region.Key())
	check(err)

	for _, me := range []uint64{1, 2} {
		holder, err := remote.FetchAtomic(ctx, 0, weft.Atomic{Op: weft.AtomicCompareSwap, Compare: 0, Value: me})
		check(err)
		fmt.Println(me, "took it:", holder == 0)
	}
	// Output:
	// 1 took it: true
	// 2 took it: false
}

// The header says where the payload belongs, and it moves straight there.
func ExampleNode_Handle() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	const store = 1
	files := map[string][]byte{}
	check(node.Handle(store, func(ctx context.Context, m weft.Message) {
		name := string(m.Header())
		files[name] = make([]byte, m.Len())
		if m.Fetch(ctx, weft.Bytes(files[name])) == nil {
			check(m.Reply(ctx, weft.Bytes(fmt.Appendf(nil, "%s has %d bytes", name, m.Len()))))
		}
	}))

	reply := make([]byte, 100)
	n, err := a.Call(ctx, store, []byte("weights"), weft.Bytes(make([]byte, 1<<20)), weft.Bytes(reply))
	check(err)
	fmt.Printf("%s\n", reply[:n])
	// Output: weights has 1048576 bytes
}
