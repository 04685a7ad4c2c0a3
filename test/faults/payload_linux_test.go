package faults

import (
	"bytes"
	"math/rand/v2"
	"sync"

	"github.com/weftcomm/weft/internal/sys"
)

const (
	eagerLimit = 64 << 10

	// maxPiece is more than any path puts in one frame.
	maxPiece = 1<<20 + 4099
)

// noise is the same in every process, and is never written.
var noise = sync.OnceValue(func() []byte {
	p := make([]byte, maxPiece+1<<18)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // never fails
	return p
})

// kinds sets how rare large pieces are. The race detector pays for every byte.
var kinds = map[bool]int{false: 64, true: 192}[sys.Race]

// piece returns what step n of a flow carries to the side that has this seed. Its
// size and its bytes follow from all three, so a piece that is damaged, repeated,
// out of order or another's is not the one expected.
func piece(seed uint64, f flow, n uint64) []byte {
	rng := rand.New(rand.NewPCG(seed, n*uint64(flows)+uint64(f)))
	var size int
	switch kind := rng.IntN(kinds); {
	case kind == 0:
		size = maxPiece - rng.IntN(8192)
	case kind < 8:
		size = eagerLimit + rng.IntN(3*eagerLimit)
	case kind < 12:
		size = eagerLimit - 9 + rng.IntN(12)
	case kind < 24:
		size = rng.IntN(eagerLimit)
	case kind < 44:
		size = rng.IntN(2048)
	default:
		size = rng.IntN(64)
	}
	if f == streamFlow {
		size = max(size, 1) // a read of nothing would not wait for its write
	}
	return noise()[rng.IntN(len(noise())-maxPiece):][:size:size]
}

// guarded is memory to lend to Weft, with bytes on both sides that nothing may write.
type guarded struct {
	whole []byte
	lent  []byte
}

var guard = bytes.Repeat([]byte{0xa5}, 256)

// lend returns n bytes, which start at a multiple of 8. It ends the last loan.
func (g *guarded) lend(n int) []byte {
	if size := n + 2*len(guard); len(g.whole) < size {
		g.whole = make([]byte, size)
	}
	g.lent = g.whole[len(guard):][:n]
	copy(g.whole, guard)
	copy(g.whole[len(guard)+n:], guard)
	return g.lent
}

// check panics if a guard was written, which no peer may bring about.
func (g *guarded) check() {
	if !bytes.HasPrefix(g.whole, guard) || !bytes.HasPrefix(g.whole[len(guard)+len(g.lent):], guard) {
		panic("memory was written outside what was granted")
	}
}
