package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weftcomm/weft"
)

// client reads one block at a time.
type client struct {
	ep    *weft.Endpoint
	slots *weft.Remote
	size  uint64 // This is the file's size.
}

func dial(ctx context.Context, node *weft.Node, address string) (*client, error) {
	ep, err := node.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	size, key := make([]byte, 8), make([]byte, 64)
	status, err := ep.Recv(ctx, tagWelcome, weft.Vector(size, key))
	if err != nil {
		return nil, err
	}
	c := &client{ep: ep, size: binary.LittleEndian.Uint64(size)}
	c.slots, err = ep.Attach(ctx, key[:max(status.Len-len(size), 0)])
	return c, err
}

// read fills buf, which has blockSize bytes, and returns the block's length.
func (c *client) read(ctx context.Context, block uint64, buf []byte) (int, error) {
	if err := c.ep.Send(ctx, tagRequest, weft.Bytes(numbers(block))); err != nil {
		return 0, err
	}
	offset, n, err := c.awaitSlot(ctx)
	if err != nil {
		return 0, err
	}
	if err := c.slots.Get(ctx, offset, weft.Bytes(buf[:n])); err != nil {
		return 0, err
	}
	// This succeeds only if the server was still waiting for it. So the lease had not
	// run out, and the slot held this block all through the get.
	return n, c.ep.SendSync(ctx, tagReturn, weft.Buffer{})
}

func (c *client) awaitSlot(ctx context.Context) (offset, n int, err error) {
	reply := make([]byte, 4096)
	status, err := c.ep.RecvMatch(ctx, weft.Match{Ignore: weft.AllBits}, weft.Bytes(reply))
	if err != nil {
		return 0, 0, err
	} else if status.Tag != tagLent {
		return 0, 0, fmt.Errorf("the server refused: %s", reply[:status.Len])
	}
	return int(binary.LittleEndian.Uint64(reply)), int(min(binary.LittleEndian.Uint64(reply[8:]), blockSize)), nil
}
