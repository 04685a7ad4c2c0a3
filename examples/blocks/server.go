package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/weftcomm/weft"
)

// These tags name the messages. Each number in a message has 8 bytes, little-endian.
const (
	tagWelcome weft.Tag = iota // The server sends the file's size, and the key of the region.
	tagRequest                 // The client sends a block's number.
	tagLent                    // The server sends the block's offset in the region, and its length.
	tagRefused                 // The server sends the reason why it lends no slot.
	tagReturn                  // The client says that it has read the block.
)

const (
	blockSize = 1 << 20
	slots     = 4 // All clients share these slots.
)

// server lends clients slots in a region. A slot is free, then filled for a request, then lent. It is free again
// when its client returns it, dies, or has kept it for longer than the lease.
type server struct {
	listener *weft.Listener
	file     *os.File
	size     uint64
	region   *weft.Region
	free     chan int // This holds the offsets of the free slots.
	lease    time.Duration
}

func newServer(node *weft.Node, path string) (_ *server, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	s := &server{size: uint64(info.Size()), free: make(chan int, slots), lease: 10 * time.Second}
	for i := range slots {
		s.free <- i * blockSize
	}
	var errs [3]error
	s.file, errs[0] = os.Open(path)
	s.region, errs[1] = node.Allocate(slots*blockSize, weft.CanRead)
	s.listener, errs[2] = node.Listen("127.0.0.1:0")
	return s, errors.Join(errs[:]...)
}

// serve takes clients until the context ends, and then frees the server.
func (s *server) serve(ctx context.Context) error {
	var clients sync.WaitGroup
	for {
		ep, err := s.listener.Accept(ctx)
		if err != nil {
			clients.Wait() // These goroutines write to the region, so they must end first.
			return errors.Join(s.listener.Close(), s.region.Close(), s.file.Close())
		}
		clients.Go(func() {
			defer ep.Abort() // One client's failure does not stop the server.
			err := ep.Send(ctx, tagWelcome, weft.Vector(numbers(s.size), s.region.Key()))
			for err == nil {
				err = s.answer(ctx, ep)
			}
		})
	}
}

// answer handles one request. It fails only if the client is of no further use.
func (s *server) answer(ctx context.Context, ep *weft.Endpoint) error {
	request := make([]byte, 8)
	status, err := ep.RecvMatch(ctx, weft.Match{Ignore: weft.AllBits}, weft.Bytes(request))
	if err != nil && !errors.Is(err, weft.ErrTruncated) {
		return err
	}
	block := binary.LittleEndian.Uint64(request)
	if status.Tag != tagRequest || status.Len != len(request) {
		return refuse(ctx, ep, "a message with tag %d and %d bytes is no request", status.Tag, status.Len)
	} else if blocks := (s.size + blockSize - 1) / blockSize; block >= blocks {
		return refuse(ctx, ep, "there is no block %d in a file of %d", block, blocks)
	} // The wait is bounded, since each slot comes back within a lease.

	slot := <-s.free // each is back within a lease
	defer func() { s.free <- slot }()
	ctx, cancel := context.WithTimeout(ctx, s.lease)
	defer cancel()
	n := int(min(blockSize, s.size-block*blockSize))
	if _, err := s.file.ReadAt(s.region.Bytes()[slot:slot+n], int64(block*blockSize)); errors.Is(err, io.EOF) {
		return refuse(ctx, ep, "the file has shrunk")
	} else if err != nil {
		return refuse(ctx, ep, "%v", err)
	}
	if err := ep.Send(ctx, tagLent, weft.Bytes(numbers(uint64(slot), uint64(n)))); err != nil {
		return err
	}
	_, err = ep.Recv(ctx, tagReturn, weft.Buffer{})
	return err
}

func refuse(ctx context.Context, ep *weft.Endpoint, format string, args ...any) error {
	return ep.Send(ctx, tagRefused, weft.Bytes(fmt.Appendf(nil, format, args...)))
}

func numbers(list ...uint64) (p []byte) {
	for _, n := range list {
		p = binary.LittleEndian.AppendUint64(p, n)
	}
	return p
}
