package pmix

import "unsafe"

// A Fence is a barrier of all the job's ranks, which also brings what each has put to every host.
type Fence struct {
	done chan struct{}
	err  error // It is set before done is closed.
}

// EnterFence returns at once, and the client takes other calls while the fence is under way. If a rank never
// enters it, a thread stays in the library for the life of the process, where it waits on memory of its own.
//
// PMIx_Fence_nb would spare that thread, but Go holds a callback up until all packages are initialized. That
// would stop the library's thread in a program that joins its job from an init function.
func (c *Client) EnterFence() *Fence {
	f := &Fence{done: make(chan struct{})}
	go func() {
		defer close(f.done)
		collect := &info{value: value{kind: kindBool, word: 1}}
		copy(collect.key[:], keyCollectData)
		f.err = c.library.failure("PMIx_Fence", c.library.fence.Call(0, 0, uintptr(unsafe.Pointer(collect)), 1))
	}()
	return f
}

// Done returns a channel that is closed when the fence is over.
func (f *Fence) Done() <-chan struct{} { return f.done }

// Result reports whether the fence is over, and if so whether it failed. It does not wait.
func (f *Fence) Result() (over bool, err error) {
	select {
	case <-f.done:
		return true, f.err
	default:
		return false, nil
	}
}
