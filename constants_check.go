package weft

import (
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// The exported constants are converted to the internal ones at no cost, so their
// values must agree. Each line compiles only if its index is 0.
func _() {
	var same [1]struct{}
	_ = same[AtomicAdd-AtomicOp(mem.Add)]
	_ = same[AtomicSwap-AtomicOp(mem.Swap)]
	_ = same[AtomicCompareSwap-AtomicOp(mem.CompareSwap)]
	_ = same[AtomicAnd-AtomicOp(mem.And)]
	_ = same[AtomicOr-AtomicOp(mem.Or)]
	_ = same[AtomicXor-AtomicOp(mem.Xor)]
	_ = same[CanRead-Rights(wire.CanRead)]
	_ = same[CanWrite-Rights(wire.CanWrite)]
	_ = same[CanAtomic-Rights(wire.CanAtomic)]
	_ = same[Less-Comparison(proto.Less)]
	_ = same[Equal-Comparison(proto.Equal)]
	_ = same[Greater-Comparison(proto.Greater)]
}
