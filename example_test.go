package weft_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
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

// The two nodes would usually be in two processes.
func Example() {
	ctx := context.Background()
	server, err := weft.Open(weft.Config{})
	check(err)
	defer server.Close()
	listener, err := server.Listen("127.0.0.1:0")
	check(err)

	client, err := weft.Open(weft.Config{})
	check(err)
	defer client.Close()
	out, err := client.Dial(ctx, listener.Addr().String())
	check(err)
	check(out.Send(ctx, 7, weft.Bytes([]byte("hello"))))

	in, err := listener.Accept(ctx)
	check(err)
	buf := make([]byte, 64)
	status, err := in.Recv(ctx, 7, weft.Bytes(buf))
	check(err)
	fmt.Printf("%s\n", buf[:status.Len])
	// Output: hello
}

// A node with a secret admits only the peers that have the same one.
func ExampleOpen() {
	server, err := weft.Open(weft.Config{Secret: weft.Secret(rand.Text())})
	check(err)
	defer server.Close()
	listener, err := server.Listen("127.0.0.1:0")
	check(err)

	stranger, err := weft.Open(weft.Config{Secret: weft.Secret(rand.Text())})
	check(err)
	defer stranger.Close()
	_, err = stranger.Dial(context.Background(), listener.Addr().String())
	fmt.Println(errors.Is(err, weft.ErrCredentials))
	// Output: true
}

func ExampleTransports() {
	transports, err := weft.Transports(weft.Config{Transports: []string{"tcp"}})
	check(err)
	for _, t := range transports {
		if t.Reason == "" {
			fmt.Println(t.Name, "can be used")
		}
	}
	// Output: tcp can be used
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
	blocks := []weft.Block{{Offset: 9, Buffer: weft.Bytes(first)}, {Offset: 0, Buffer: weft.Bytes(second)}}
	check(remote.GetBatch(ctx, blocks))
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

func ExampleEndpoint_SendActive() {
	node, a, _ := connected()
	defer node.Close()

	const note = 2
	notes := make(chan string)
	check(node.Handle(note, func(_ context.Context, m weft.Message) {
		notes <- fmt.Sprintf("%s: %s", m.Header(), m.Payload())
	}))
	check(a.SendActive(context.Background(), note, []byte("step 9"), weft.Bytes([]byte("done"))))
	fmt.Println(<-notes)
	// Output: step 9: done
}

// A probe gives the size, so the buffer can be made to fit.
func ExampleEndpoint_Probe() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	check(a.Send(ctx, 3, weft.Bytes([]byte("of any length"))))
	status, err := b.Probe(ctx, weft.Match{Ignore: weft.AllBits})
	check(err)
	buf := make([]byte, status.Len)
	_, err = b.Recv(ctx, status.Tag, weft.Bytes(buf))
	check(err)
	fmt.Printf("%d: %s\n", status.Tag, buf)
	// Output: 3: of any length
}

// A server takes a request from any peer, and answers on the endpoint that carried it.
func ExampleNode_Recv() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	const request, answer weft.Tag = 1, 2
	check(a.Send(ctx, request, weft.Buffer{}))

	status, err := node.Recv(ctx, weft.Match{Tag: request}, weft.Buffer{})
	check(err)
	check(status.Peer.Send(ctx, answer, weft.Bytes([]byte("yes"))))

	buf := make([]byte, 3)
	_, err = a.Recv(ctx, answer, weft.Bytes(buf))
	check(err)
	fmt.Printf("%s\n", buf)
	// Output: yes
}

// The peer receives all that was sent before it gets io.EOF.
func ExampleEndpoint_Close() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	check(a.Send(ctx, 0, weft.Bytes([]byte("last words"))))
	check(a.Close())
	for range 2 {
		status, err := b.Recv(ctx, 0, weft.Bytes(make([]byte, 64)))
		fmt.Println(status.Len, err)
	}
	// Output:
	// 10 <nil>
	// 0 EOF
}

// A put has landed only once Flush returns.
func ExampleRemote_Put() {
	ctx := context.Background()
	node, a, _ := connected()
	defer node.Close()

	region, err := node.Register(weft.Bytes([]byte("warp and ....")), weft.CanRead|weft.CanWrite)
	check(err)
	defer region.Close()
	remote, err := a.Attach(ctx, region.Key())
	check(err)

	check(remote.Put(ctx, 9, weft.Bytes([]byte("weft"))))
	check(remote.Flush(ctx))
	buf := make([]byte, remote.Len())
	check(remote.Get(ctx, 0, weft.Bytes(buf)))
	fmt.Printf("%s\n", buf)
	// Output: warp and weft
}

// A message that follows a fence tells the owner that the puts before it have landed.
func ExampleEndpoint_Fence() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	region, err := node.Allocate(6, weft.CanWrite)
	check(err)
	defer region.Close()
	remote, err := a.Attach(ctx, region.Key())
	check(err)

	check(remote.Put(ctx, 0, weft.Bytes([]byte("landed"))))
	check(a.Fence(ctx))
	check(a.Send(ctx, 0, weft.Buffer{}))

	_, err = b.Recv(ctx, 0, weft.Buffer{})
	check(err)
	fmt.Printf("%s\n", region.Bytes())
	// Output: landed
}

// The listener suits http.Serve, and DialContext suits http.Transport.
func ExampleNode_DialContext() {
	node, err := weft.Open(weft.Config{})
	check(err)
	defer node.Close()
	listener, err := node.Listen("127.0.0.1:0")
	check(err)

	out, err := node.DialContext(context.Background(), "tcp", listener.Addr().String())
	check(err)
	in, err := listener.Net().Accept()
	check(err)
	_, err = io.WriteString(out, "a stream of bytes")
	check(errors.Join(err, out.Close()))

	text, err := io.ReadAll(in)
	check(err)
	fmt.Printf("%s\n", text)
	// Output: a stream of bytes
}

func ExampleEndpoint_Stats() {
	node, a, _ := connected()
	defer node.Close()

	check(a.Send(context.Background(), 0, weft.Bytes(make([]byte, 100))))
	stats := a.Stats()
	fmt.Println(stats.Eager, "eager message of", stats.BytesSent, "bytes")
	// Output: 1 eager message of 100 bytes
}

// A snapshot says why a receive has not completed.
func ExampleNode_Snapshot() {
	ctx := context.Background()
	node, a, b := connected()
	defer node.Close()

	var r weft.Request
	check(b.StartRecv(&r, weft.Match{Tag: 7}, weft.Buffer{}))
	check(a.Send(ctx, 8, weft.Buffer{}))
	check(a.Flush(ctx))

	snapshot, err := node.Snapshot(ctx)
	check(err)
	for _, op := range snapshot.Pending {
		fmt.Printf("%s: %s\n", op.What, op.Why)
	}
	// Output: receive for tag 7: the peer's 1 unmatched message carries tag 8
}
