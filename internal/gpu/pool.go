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

// pool keeps a GPU's pinned memory and queues for reuse.
type pool struct {
	mu            sync.Mutex
	size          int // This is the size of all slabs, in bytes.
	chunks        []mem.Chunk
	pendingChunks []pendingChunk
	freeWords     []*markWords
	retiredWords  []*markWords // These are free once their closed streams have written their last marks.
	freeQueues    []*Queue
	queues        map[*Queue]struct{} // These are in use. The watchdog checks their progress.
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
			const mib = maxStaging >> 20
			return mem.Chunk{}, fmt.Errorf("transfers under way hold all %d MiB of the GPU's staging memory", mib)
		}
		if err := d.addSlab(); err != nil {
			return mem.Chunk{}, fmt.Errorf("pinning staging memory beyond the %d MiB in use: %w", d.Staging()>>20, err)
		}
	}
}

func (d *Device) addSlab() error {
	return d.doWatched(func() error {
		host, address, err := libcuda.AllocPinned(slabSize)
		if err != nil {
			return err
		}
		d.pool.mu.Lock()
		defer d.pool.mu.Unlock()
		d.pool.size += slabSize
		for at := 0; at < slabSize; at += mem.ChunkSize {
			chunk := mem.Chunk{Host: host[at:][:mem.ChunkSize:mem.ChunkSize], Address: address + uintptr(at)}
			d.pool.chunks = append(d.pool.chunks, chunk)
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

// Staging returns how many bytes of staging memory are in use.
func (d *Device) Staging() int {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	d.pool.reclaim()
	return d.pool.size - len(d.pool.chunks)*mem.ChunkSize
}

// pendingChunk has been freed, but a stream may write to it until that stream reaches mark.
type pendingChunk struct {
	mem.Chunk
	reached *atomic.Uint64
	mark    uint64
}

// reclaim frees the pending chunks whose marks have been reached. The caller holds p.mu.
func (p *pool) reclaim() {
	p.pendingChunks = slices.DeleteFunc(p.pendingChunks, func(c pendingChunk) bool {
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
