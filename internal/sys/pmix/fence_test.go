//go:build linux && (amd64 || arm64) && !noffi

package pmix

import (
	"testing"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

func TestTheCallbackRecordsItsStatus(t *testing.T) {
	for _, status := range []int32{0, errTimeout} {
		state := &fenceState{status: 1}
		ffi.Func(fenceCallback).Call(uintptr(status), uintptr(unsafe.Pointer(state)))
		if state.status != status || state.over.Load() != 1 || state.collect != (info{}) {
			t.Errorf("status %d gives %d, and over is %d", status, state.status, state.over.Load())
		}
	}
}
