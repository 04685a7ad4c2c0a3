package pmix

import (
	"errors"
	"structs"
	"sync/atomic"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// A Fence is a barrier of all the job's ranks, which also brings what each has put to every host.
type Fence struct {
	library *library
	state   *fenceState
}

// fenceState is what the library may use until a fence is over. That may be never, so it is in C memory that is
// not freed.
type fenceState struct {
	_       structs.HostLayout
	status  int32
	over    atomic.Uint32 // It is set after status.
	collect info
}

// EnterFence returns at once. No thread waits for the fence, so the client takes any other call while it is
// under way, Finalize included.
func (c *Client) EnterFence() (*Fence, error) {
	l := c.library
	address := l.calloc.Call(1, unsafe.Sizeof(fenceState{}))
	if address == 0 {
		return nil, errors.New("there is no memory for a fence")
	}
	state := ffi.At[fenceState](address)
	state.collect.value = value{kind: kindBool, word: 1}
	copy(state.collect.key[:], keyCollectData)
	status := int32(l.fence.Call(0, 0, ffi.Address(&state.collect), 1, fenceCallback, address))
	if status != 0 { // The fence is over already, and the library will not call back.
		state.status = status
		state.over.Store(1)
	}
	return &Fence{library: l, state: state}, nil
}

// Result reports whether the fence is over, and if so whether it failed. It does not wait.
func (f *Fence) Result() (over bool, err error) {
	switch {
	case f.state.over.Load() == 0:
		return false, nil
	case f.state.status == succeededAtOnce:
		return true, nil
	}
	return true, f.library.failure("PMIx_Fence_nb", uintptr(f.state.status))
}
