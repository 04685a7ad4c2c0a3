//go:build !linux || !(amd64 || arm64) || noffi

// Package ffi would call native libraries, which this build cannot.
package ffi

import (
	"errors"
	"syscall"
)

// Library is an open library.
type Library uintptr

// Open fails.
func Open(string) (Library, error) {
	return 0, errors.New("this build opens no native library: that needs Linux on amd64 or arm64, and no noffi tag")
}

// Func is a function of a library.
type Func uintptr

// Find finds nothing.
func (Library) Find(string) Func { return 0 }

// Call cannot be reached, since no Library opens.
func (Func) Call(...uintptr) uintptr { panic("ffi: a call in a build without native libraries") }

// CallErrno cannot be reached, since no Library opens.
func (f Func) CallErrno(...uintptr) (uintptr, syscall.Errno) { return f.Call(), 0 }

// Fast cannot be reached, since no Library opens.
func (f Func) Fast(*Args) uintptr { return f.Call() }

// InTurn cannot be reached, since no Library opens.
func InTurn(calls []Call) int { return int(calls[0].Func.Call()) }

// KeepSignals does nothing, since no library can replace the signal handlers.
func KeepSignals() (restore func()) { return func() {} }
