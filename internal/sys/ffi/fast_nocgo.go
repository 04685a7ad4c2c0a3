//go:build linux && (amd64 || arm64) && !noffi && !cgo

package ffi

// Fast is Call for a data path. It does not allocate if a is on the heap already.
func (f Func) Fast(a *Args) uintptr { return f.Call(a[:]...) }

// Each calls a function of three arguments up to n times, and adds stride to the second argument each time. It
// stops at the first result other than 0, and returns that. It changes a.
func (f Func) Each(a *Args, stride uintptr, n int) (result int32) {
	for ; n > 0 && result == 0; n, a[1] = n-1, a[1]+stride {
		result = int32(f.Fast(a))
	}
	return result
}
