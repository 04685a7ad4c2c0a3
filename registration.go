package weft

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// maxRegistrations is how many Registrations a process can have open.
const maxRegistrations = 4096

var openRegistrations atomic.Int32

// Registration is a program's promise that some memory stays mapped. See RegisterLocal.
type Registration struct {
	extent *mrcache.Extent // It is nil if there is nothing to keep registered.
	closed atomic.Bool
}

// RegisterLocal lets RDMA devices keep buf registered until Close. It is for long-lived memory
// that Go did not allocate, such as a mapping or C's heap, which is otherwise registered anew
// for each transfer. It gives peers no access, holds for all of the process's nodes, and
// changes nothing on paths other than verbs and libfabric.
//
// The memory remains the program's, and any part of it can be an operation's buffer. Until Close it
// must keep its pages: do not unmap, remap, truncate or free it, or discard pages with madvise.
// A device registers all of it when a transfer first needs some. If that fails, as at the limit on
// locked memory, the bytes are copied and Endpoint.Stats says why.
//
// buf is one slice, or memory from package cuda, for which the call is needless. It fails with
// ErrLimit if the process has 4,096 Registrations open.
func RegisterLocal(buf Buffer) (*Registration, error) {
	r, err := registerLocal(buf.mem())
	if err != nil {
		return nil, fmt.Errorf("weft: register local memory: %w", err)
	}
	return r, nil
}

func registerLocal(buf mem.Buffer) (*Registration, error) {
	switch {
	case !buf.IsFlat() && !buf.IsCUDA():
		return nil, errors.New("the buffer is a Vector, so register each of its pieces")
	case buf.IsCUDA() && buf.Allocation().IsFreed():
		return nil, mem.ErrFreed
	}
	if openRegistrations.Add(1) > maxRegistrations {
		openRegistrations.Add(-1)
		return nil, fmt.Errorf("%w: the process has %d registrations open", ErrLimit, maxRegistrations)
	}
	r := new(Registration)
	if buf.IsFlat() && buf.Len() > 0 {
		r.extent = mrcache.Keep(buf)
	}
	return r, nil
}

// Close deregisters the memory. An operation that is using it goes on, and holds its registration
// to its end. The memory may be unmapped once Close has returned and such operations have
// completed. A second Close returns net.ErrClosed.
func (r *Registration) Close() error {
	r.extent.End()
	if r.closed.Swap(true) {
		return fmt.Errorf("weft: close registration: %w", net.ErrClosed)
	}
	openRegistrations.Add(-1)
	return nil
}
