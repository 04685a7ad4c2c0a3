package ffi

import "unsafe"

// Args are those of Func.Fast. None may point to Go's heap or stack.
type Args [6]uintptr

// At views memory of a library's as a T.
func At[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// Address returns where p points, which is outside Go's heap and stack.
func Address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// Place views the start of a mapping as a T.
func Place[T any](mapping []byte) *T {
	var zero T
	return (*T)(unsafe.Pointer(&mapping[:unsafe.Sizeof(zero)][0]))
}

// PlaceAll views a mapping as all the Ts that it holds.
func PlaceAll[T any](mapping []byte) []T {
	first := Place[T](mapping)
	return unsafe.Slice(first, uintptr(len(mapping))/unsafe.Sizeof(*first))
}

// String copies a C string, which may be null.
func String(address uintptr) string {
	var text []byte
	for ; address != 0 && *At[byte](address) != 0; address++ {
		text = append(text, *At[byte](address))
	}
	return string(text)
}
