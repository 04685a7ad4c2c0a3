package weft

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
)

// Number is an element type whose memory a peer may write: it holds no pointer,
// and every bit pattern is one of its values.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// Numbers names the memory of s, as Bytes does for bytes. It does not copy or allocate.
// Lengths and offsets still count bytes, in Buffer.Len, Buffer.Slice and Status.Len alike.
//
// The numbers travel as they lie in memory, which is little-endian on amd64 and arm64.
// Nothing is converted, and nothing checks that the peer uses the same type.
func Numbers[T Number](s []T) Buffer { return Buffer(mem.Numbers(s)) }

// View returns the memory of p as numbers, in the byte order of Numbers. It is for bytes
// that something else has allocated, such as Region.Bytes. It does not copy, so the result
// may be used for only as long as p may.
//
// It fails unless p holds a whole number of elements, and is aligned for them. A region
// from Allocate is aligned for any.
func View[T Number](p []byte) ([]T, error) {
	s, err := mem.View[T](p)
	if err != nil {
		return nil, fmt.Errorf("weft: view %d bytes as %T: %w", len(p), s, err)
	}
	return s, nil
}
