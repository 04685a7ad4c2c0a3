package main

import (
	"math/rand/v2"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cuda"
)

// pageSize holds the keys and values of 16 tokens, for 8 heads of 128 numbers of 2 bytes.
const pageSize = 2 * 16 * 8 * 128 * 2

// pool has the pages of each layer, one layer after another. It lasts as long as the process.
type pool struct {
	region *weft.Region
	slice  func(from, to int) weft.Buffer
}

func poolSize() int { return *layers * 2 * *pages * pageSize }

// newPool allocates the pool. It is the only code that differs between host and GPU memory.
func newPool(job *cluster.Job) (*pool, error) {
	node := job.Node()
	if !*onGPU {
		region, err := node.Allocate(poolSize(), weft.CanRead)
		return &pool{region, func(from, to int) weft.Buffer { return weft.Bytes(region.Bytes()[from:to]) }}, err
	}
	gpus, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	gpu, err := cuda.Open(job.LocalRank() % gpus)
	if err != nil {
		return nil, err
	}
	memory, err := gpu.Alloc(cuda.OnDevice, poolSize())
	if err != nil {
		return nil, err
	}
	region, err := node.Register(memory.Buffer(), weft.CanRead)
	return &pool{region, memory.Slice}, err
}

func (p *pool) whole() weft.Buffer { return p.slice(0, poolSize()) }

// table says which page of the pool has each page of a sequence, in every layer.
type table []uint32

// newTable scatters a sequence, as an allocator that has run for a while would.
func newTable() (t table) {
	for _, page := range rand.Perm(2 * *pages)[:*pages] {
		t = append(t, uint32(page))
	}
	return t
}

// offset returns where page i of the sequence lies in the pool.
func (t table) offset(layer, i int) int { return (layer*2**pages + int(t[i])) * pageSize }

// image stands in for the model. It returns a pool's bytes: those of one sequence,
// which differ for each of its pages, and zeros elsewhere.
func (t table) image(sequence weft.Tag) []byte {
	image, source := make([]byte, poolSize()), rand.NewChaCha8([32]byte{byte(sequence)})
	for layer := range *layers {
		for i := range t {
			_, _ = source.Read(image[t.offset(layer, i):][:pageSize]) // It never fails.
		}
	}
	return image
}
