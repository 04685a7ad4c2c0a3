package weft

import (
	"fmt"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/wire"
)

// Allocator gives the memory for a message or a reply whose size has become known. It runs on the
// goroutine of the call that it was passed to, and may block. To refuse the size, it returns an error,
// which the call then wraps.
type Allocator func(size int) (Buffer, error)

// probedSize is the size from which an allocation could take the last of the address space.
const probedSize = 16 << 20

// allocate returns memory for bytes that a peer has announced. Its errors match ErrLimit.
func allocate(size int) ([]byte, error) {
	if size > wire.MaxHeld {
		return nil, fmt.Errorf("%w: it has %d bytes, and Weft allocates at most %d GiB", ErrLimit, size, wire.MaxHeld>>30)
	}
	if size >= probedSize {
		// The Go runtime dies if it cannot map the memory, so find that out first.
		probe, err := headroom.MapPrivate(size)
		if err != nil {
			return nil, err
		}
		headroom.Unmap(probe)
	}
	return make([]byte, size), nil
}
