//go:build linux && (amd64 || arm64) && !noffi && !cgo

package ffi

// Fast is Call for a data path. It does not allocate if a is on the heap already.
func (f Func) Fast(a *Args) uintptr { return f.Call(a[:]...) }
