package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
)

// Sequences are numbered from 1. A sequence's number is the tag of its two messages: its page table, and then
// the reply that its pages have been fetched.
const (
	tagKey    weft.Tag = 0
	sequences weft.Tag = 3
)

func prefill(ctx context.Context, ep *weft.Endpoint, p *pool) error {
	if err := ep.Send(ctx, tagKey, weft.Bytes(p.region.Key())); err != nil {
		return err
	}
	for sequence := tagKey + 1; sequence <= sequences; sequence++ {
		t := newTable()
		message, _ := binary.Append(nil, binary.LittleEndian, t) // A fixed-size type cannot fail.
		// Copy takes memory of any kind. A real model would wait for its kernels here.
		if err := cuda.Copy(p.whole(), weft.Bytes(t.image(sequence))); err != nil {
			return err
		}
		if err := ep.Send(ctx, sequence, weft.Bytes(message)); err != nil {
			return err
		}
		// The pages may be used again only after this, or once the peer is lost.
		if _, err := ep.Recv(ctx, sequence, weft.Buffer{}); err != nil {
			return err
		}
	}
	return nil
}

func decode(ctx context.Context, ep *weft.Endpoint, p *pool) error {
	key := make([]byte, 64)
	status, err := ep.Recv(ctx, tagKey, weft.Bytes(key))
	if err != nil {
		return err
	}
	source, err := ep.Attach(ctx, key[:status.Len])
	if err != nil {
		return err
	}
	for sequence := tagKey + 1; sequence <= sequences; sequence++ {
		mine, got := newTable(), make([]byte, poolSize())
		if err := cuda.Copy(p.whole(), weft.Bytes(got)); err != nil {
			return err
		}
		took, err := fetch(ctx, ep, source, sequence, p, mine)
		if err != nil {
			return err
		}
		// The whole pool is compared, so a write to another sequence's page shows too.
		if err := cuda.Copy(weft.Bytes(got), p.whole()); err != nil {
			return err
		} else if !bytes.Equal(got, mine.image(sequence)) {
			return fmt.Errorf("sequence %d: the pool does not hold what prefill made", sequence)
		}
		n := *layers * *pages
		fmt.Printf("sequence %d: %d pages over %s in %v, %.0f MiB/s, verified\n",
			sequence, n, ep.Path().Transport, took.Round(time.Microsecond), float64(n*pageSize)/(1<<20)/took.Seconds())
	}
	if gpu := ep.Stats().GPU; *onGPU {
		fmt.Printf("GPU transfers: %d direct, %d through the host. %s\n",
			gpu.Direct, gpu.Staged+gpu.Small, gpu.NotDirect)
	}
	return nil
}

// fetch moves a sequence to this side's pages, and returns how long the batch took.
func fetch(
	ctx context.Context, ep *weft.Endpoint, source *weft.Remote, sequence weft.Tag, p *pool, mine table,
) (time.Duration, error) {
	theirs, message := make(table, *pages), make([]byte, 4**pages)
	status, err := ep.Recv(ctx, sequence, weft.Bytes(message))
	if err == nil {
		_, err = binary.Decode(message[:status.Len], binary.LittleEndian, theirs)
	}
	if err != nil {
		return 0, err
	}
	var blocks []weft.Block
	for layer := range *layers {
		for i := range mine {
			to := mine.offset(layer, i)
			blocks = append(blocks, weft.Block{Offset: theirs.offset(layer, i), Buffer: p.slice(to, to+pageSize)})
		}
	}
	began := time.Now()
	if err := source.GetBatch(ctx, blocks); err != nil {
		return 0, err
	}
	return time.Since(began), ep.Send(ctx, sequence, weft.Buffer{})
}
