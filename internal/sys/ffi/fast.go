//go:build linux && (amd64 || arm64) && !noffi

package ffi

import "unsafe"

// This file makes the calls of the data path, which do not allocate. They cost the same with and without cgo, and a
// third of what Func.Call does. The runtime promises to keep cgocall, on which purego stands too.
//
// A function that is called in this way must not call back into Go, which could move the stack that holds its Call.

//go:linkname cgocall runtime.cgocall
//go:noescape
func cgocall(function uintptr, argument unsafe.Pointer) int32

// callInTurn is the address of a function in assembly that has C's calling convention. It is given a *[]Call, and
// returns how many of those it has not made.
var callInTurn uintptr

// InTurn makes one or more calls with one switch from Go to C. It stops after the first whose result, as an int of
// C's, is not 0. It returns the number that it has made.
func InTurn(calls []Call) int {
	return len(calls) - int(cgocall(callInTurn, unsafe.Pointer(&calls)))
}

// Fast is Call for the data path.
func (f Func) Fast(a *Args) uintptr {
	call := [1]Call{{Func: f, Args: *a}}
	InTurn(call[:])
	return call[0].Result
}
