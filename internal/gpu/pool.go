package gpu

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

const (
	// Staging memory grows by a slab at a time, up to maxStaging. It is never
	// given back, since that would wait for all of the GPU's work.
	slabSize   = 16 * mem.ChunkSize
	maxStaging = 1 << 30

	// keptQueues bounds the Queues kept for reuse.
	keptQueues = 16
)

// pool is a GPU's pinned memory and queues.
type pool struct {
	mu      sync.Mutex
	size    int
	chunks  []mem.Chunk
	late    []lateChunk
	signals []*signals
	retired []*signals // whose streams have yet to write them
	spare   []*Queue
	queues  map[*Queue]struct{} // in use
}

// Chunk lends staging memory.
func (d *Device) Chunk() (mem.Chunk, error) {
	for p := &d.pool; ; {
		p.mu.Lock()
		p.reclaim()
		if chunk, ok := pop(&p.chunks); ok {
			p.mu.Unlock()
			return chunk, nil
		}
		full := p.size >= maxStaging
		p.mu.Unlock()
		if full {
			return mem.Chunk{}, fmt.Errorf("transfers under way hold all %d MiB of the GPU's staging memory", maxStaging>>20)
		}
		if err := d.addSlab(); err != nil {
			return mem.Chunk{}, fmt.Errorf("pinning staging memory: %w", err)
		}
	}
}

func (d *Device) addSlab() error {
	return d.serve(func() error {
		host, address, err := libcuda.AllocPinned(slabSize)
		if err != nil {
			return err
		}
		d.pool.mu.Lock()
		defer d.pool.mu.Unlock()
		d.pool.size += slabSize
		for at := 0; at < slabSize; at += mem.ChunkSize {
			d.pool.chunks = append(d.pool.chunks, mem.Chunk{Host: host[at:][:mem.ChunkSize:mem.ChunkSize], Address: address + uintptr(at)})
		}
		return nil
	})
}

// FreeChunk takes staging memory back.
func (d *Device) FreeChunk(c mem.Chunk) {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	d.pool.chunks = append(d.pool.chunks, c)
}

// Staging returns how many bytes of staging memory are lent.
func (d *Device) Staging() int {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	d.pool.reclaim()
	return d.pool.size - len(d.pool.chunks)*mem.ChunkSize
}

// lateChunk has been given back, but a stream writes it until it reaches a mark.
type lateChunk struct {
	mem.Chunk
	reached *atomic.Uint64
	mark    uint64
}

func (p *pool) reclaim() {
	p.late = slices.DeleteFunc(p.late, func(c lateChunk) bool {
		done := c.reached.Load() >= c.mark
		if done {
			p.chunks = append(p.chunks, c.Chunk)
		}
		return done
	})
}

func pop[T any](list *[]T) (v T, ok bool) {
	last := len(*list) - 1
	if last >= 0 {
		v, *list = (*list)[last], (*list)[:last]
	}
	return v, last >= 0
}
