package ffi

import "unsafe"

// Args holds the arguments of a call on the data path. None may point to Go's heap or stack.
type Args [6]uintptr

// Call is a call for InTurn, and its result.
type Call struct {
	Func   Func
	Args   Args
	Result uintptr
}

// At views the C memory at an address as a T.
func At[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// Address returns the address in p, which must lie outside Go's heap and stack.
func Address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// Size returns the size of a T, such as that of a mapping for Place.
func Size[T any]() int {
	var zero T
	return int(unsafe.Sizeof(zero))
}

// Place views the start of a mapping as a T.
func Place[T any](mapping []byte) *T { return (*T)(unsafe.Pointer(&mapping[:Size[T]()][0])) }

// PlaceAll views a mapping as all the Ts that it holds.
func PlaceAll[T any](mapping []byte) []T {
	return unsafe.Slice(Place[T](mapping), len(mapping)/Size[T]())
}

// String copies a C string, which may be null.
func String(address uintptr) string {
	var text []byte
	for ; address != 0 && *At[byte](address) != 0; address++ {
		text = append(text, *At[byte](address))
	}
	return string(text)
}
