package docs

// This file has the code that the guide shows outside its tutorial. Its tests are in guide_test.go.

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/inspect"
)

// The high half of a tag is the kind of message, and the low half is an id.
const (
	kindRequest weft.Tag = 1 << 32
	kindReply   weft.Tag = 2 << 32
	idBits      weft.Tag = 1<<32 - 1
)

// nextReply receives the oldest reply, whatever its id.
func nextReply(ctx context.Context, ep *weft.Endpoint, buf []byte) (id weft.Tag, n int, err error) {
	status, err := ep.RecvMatch(ctx, weft.Match{Tag: kindReply, Ignore: idBits}, weft.Bytes(buf))
	return status.Tag & idBits, status.Len, err
}

// exchange sends out and receives in. Both sides may call it at once, with messages of any size.
func exchange(ctx context.Context, ep *weft.Endpoint, tag weft.Tag, out, in []byte) error {
	var recv weft.Request
	if err := ep.StartRecv(&recv, weft.Match{Tag: tag}, weft.Bytes(in)); err != nil {
		return err
	}
	defer recv.Cancel() // After an error, this takes the buffer back from Weft.
	if err := ep.Send(ctx, tag, weft.Bytes(out)); err != nil {
		return err
	}
	_, err := recv.Wait(ctx)
	return err
}

// echo answers the requests of all peers until the context ends or the node closes.
func echo(ctx context.Context, node *weft.Node) error {
	buf := make([]byte, 4096)
	for {
		status, err := node.Recv(ctx, weft.Match{Tag: kindRequest, Ignore: idBits}, weft.Bytes(buf))
		if err == nil {
			err = status.Peer.Send(ctx, kindReply|status.Tag&idBits, weft.Bytes(buf[:status.Len]))
		}
		if status.Peer == nil { // The receive has met no message.
			return err
		}
		if err != nil {
			status.Peer.Abort() // The failure is this peer's alone.
		}
	}
}

// receiveWhole receives the next message with the tag into a buffer of its size, or drops it if that is over 16 MiB.
func receiveWhole(ctx context.Context, ep *weft.Endpoint, tag weft.Tag) ([]byte, error) {
	claim, err := ep.Claim(ctx, weft.Match{Tag: tag})
	if err != nil {
		return nil, err
	}
	if claim.Len > 16<<20 {
		claim.Discard()
		return nil, errors.New("the message is too long")
	}
	defer claim.Release() // If the context ends first, this leaves the message for the next receive.
	buf := make([]byte, claim.Len)
	_, err = claim.Recv(ctx, weft.Bytes(buf))
	return buf, err
}

// collect receives a part from each endpoint, and gives each to use as soon as it has come.
func collect(ctx context.Context, node *weft.Node, eps []*weft.Endpoint, use func(part []byte)) error {
	queue, err := weft.NewCompletionQueue[[]byte](node, len(eps))
	if err != nil {
		return err
	}
	defer queue.Close() // After an error, this cancels the receives that are left.
	for _, ep := range eps {
		recv, buf := new(weft.Request), make([]byte, 4096)
		if err := ep.StartRecv(recv, weft.Match{Tag: kindReply}, weft.Bytes(buf)); err != nil {
			return err
		}
		if err := queue.Add(recv, buf); err != nil {
			recv.Cancel()
			return err
		}
	}
	for range eps {
		done, err := queue.Wait(ctx)
		if err != nil {
			return err
		}
		status, err := done.Request.Wait(ctx)
		if err != nil {
			return err
		}
		use(done.Value[:status.Len])
	}
	return nil
}

// sendPart delivers one part through an endpoint of its own. Run it in a goroutine for each part.
func sendPart(ctx context.Context, node *weft.Node, address string, tag weft.Tag, part []byte) error {
	ep, err := node.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer ep.Close()
	return ep.SendSync(ctx, tag, weft.Bytes(part))
}

// appendRecord reserves room in a peer's log and writes the record there.
// The region's first word counts the bytes that are taken, and the records follow it.
func appendRecord(ctx context.Context, remote *weft.Remote, record []byte) error {
	taken, err := remote.FetchAtomic(ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: uint64(len(record))})
	if err != nil {
		return err
	}
	if err := remote.Put(ctx, 8+int(taken), weft.Bytes(record)); err != nil {
		return err
	}
	return remote.Flush(ctx)
}

const storeID = 1

// serveStore keeps each payload under the name that is in its header.
func serveStore(node *weft.Node, files map[string][]byte) error {
	return node.Handle(storeID, func(ctx context.Context, m weft.Message) {
		data := make([]byte, m.Len())
		err := m.Fetch(ctx, weft.Bytes(data))
		if err == nil {
			files[string(m.Header())] = data
			err = m.Reply(ctx, weft.Buffer{})
		}
		if err != nil {
			log.Print(err)
		}
	})
}

// store returns when the peer's handler has stored the data.
func store(ctx context.Context, ep *weft.Endpoint, name string, data []byte) error {
	_, err := ep.Call(ctx, storeID, []byte(name), weft.Bytes(data), weft.Buffer{})
	return err
}

func serveHTTP(listener *weft.Listener, handler http.Handler) error {
	return http.Serve(listener.Net(), handler)
}

func newHTTPClient(node *weft.Node) *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: node.DialContext}}
}

func mountSnapshot(mux *http.ServeMux, node *weft.Node) {
	mux.Handle("/debug/weft", inspect.Handler(node))
}

// gather returns one byte from each rank of the job.
func gather(ctx context.Context, mine byte) ([]byte, error) {
	job, err := cluster.Join(ctx, cluster.Config{}) // This returns when every rank has arrived.
	if err != nil {
		return nil, err
	}
	defer job.Abort() // After Close, this does nothing.

	all := make([]byte, job.Size())
	all[job.Rank()] = mine
	if err := job.AllGather(ctx, weft.Bytes(all)); err != nil {
		return nil, err
	}
	return all, job.Close()
}

// sendFromGPU sends memory that another CUDA library has allocated and filled.
func sendFromGPU(ctx context.Context, ep *weft.Endpoint, tag weft.Tag, pointer uintptr, size int) error {
	m, err := cuda.Wrap(pointer, size)
	if err != nil {
		return err
	}
	return ep.Send(ctx, tag, m.Buffer())
}

// haloStep exchanges buffers with the peer, and then runs a kernel on what has come.
func haloStep(ctx context.Context, s *cuda.Stream, ep *weft.Endpoint, k *cuda.Kernel, out, in *cuda.Memory) error {
	err := s.Enqueue(ctx, cuda.Send(ep, 0, out.Buffer()), cuda.Recv(ep, weft.Match{}, in.Buffer(), nil))
	if err == nil {
		err = s.Launch(ctx, k, 64, 256, uint64(in.Pointer()))
	}
	return errors.Join(err, s.Sync(ctx))
}

// These need a GPU, so they are only compiled.
var _, _ = sendFromGPU, haloStep

const getID = 2

var errNotFound = &weft.CallError{Code: 1, Message: "no such key"}

// serveValues answers calls at the address until ctx ends, and then finishes those that are under way.
func serveValues(ctx context.Context, node *weft.Node, address string, values map[string][]byte) error {
	get := func(ctx context.Context, in *weft.Incoming) error {
		value, ok := values[string(in.Header)]
		if !ok {
			return errNotFound
		}
		return in.Reply(ctx, weft.Bytes(value))
	}
	if err := node.Serve(getID, 0, limitSize(1<<20, get)); err != nil {
		return err
	}
	if _, err := node.Listen(address); err != nil {
		return err
	}
	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return node.Shutdown(ctx)
}

// getValue takes a client from node.NewClient(weft.ClientConfig{}, address).
func getValue(ctx context.Context, client *weft.Client, key string) (value []byte, found bool, err error) {
	reply, err := client.CallAlloc(ctx, getID, []byte(key), weft.Buffer{})
	if errors.Is(err, errNotFound) {
		return nil, false, nil
	}
	return reply.Payload, err == nil, err
}

// limitSize refuses a large payload before any of it has moved.
func limitSize(most int, next weft.ConcurrentHandler) weft.ConcurrentHandler {
	return func(ctx context.Context, in *weft.Incoming) error {
		if in.Len() > most {
			return fmt.Errorf("the payload has %d bytes, and the most is %d", in.Len(), most)
		}
		return next(ctx, in)
	}
}
