package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/mem"
)

// mappability says who can map a fakeMemory.
type mappability uint8

const (
	mappable     mappability = iota
	unexportable             // The sender knows that it needs a bounce buffer.
	unimportable             // The receiver has to tell it.
)

// A fake GPU has so few bounce buffers, and so small, that transfers are split and wait for each other.
const (
	fakeBounceSize    = 100 << 10
	fakeBounceBuffers = 2
)

func (g *fakeGPU) NewBounceBuffer(bool) (*mem.Allocation, func(), error) {
	if g.bounceBuffers == fakeBounceBuffers {
		return nil, nil, errors.New("out of memory")
	}
	g.bounceBuffers++
	g.bounced = true
	m := g.alloc(make([]byte, fakeBounceSize))
	return &m.Allocation, func() {
		g.bounceBuffers--
		m.inUse = false
		m.Freed.Store(true)
	}, nil
}
