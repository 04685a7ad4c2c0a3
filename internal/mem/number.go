package mem

import (
	"fmt"
	"unsafe"
)

// Number is a type of which every bit pattern is a value, and which holds no pointer.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// Numbers returns a Buffer for the memory of s.
func Numbers[T Number](s []T) Buffer {
	return Buffer{base: unsafe.Pointer(unsafe.SliceData(s)), size: len(s) * int(unsafe.Sizeof(T(0)))}
}

// View returns the memory of p as numbers. It fails unless p is aligned for them, and holds a whole number of them.
func View[T Number](p []byte) ([]T, error) {
	size, alignment := int(unsafe.Sizeof(T(0))), unsafe.Alignof(T(0))
	switch {
	case len(p) == 0:
		return nil, nil
	case len(p)%size != 0:
		return nil, fmt.Errorf("the length is not a multiple of %d", size)
	case AddressOf(p)%alignment != 0:
		return nil, fmt.Errorf("the memory is not aligned to %d bytes", alignment)
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&p[0])), len(p)/size), nil
}
