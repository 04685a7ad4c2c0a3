package gpu

import (
	"cmp"
	"sync"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
)

// hostRelaySize is how much of a copy between two GPUs passes through the host at a time.
const hostRelaySize = 4 << 20

// relay is the bounce buffer through which Copy takes the memory of a GPU that peer access does not cover.
type relay struct {
	mu     sync.Mutex
	buffer *Memory // It is nil until its first use, and is then kept.
}

// Copy copies src to dst, which must be as long, and returns when the copy is complete. Between two GPUs it is
// direct if peer access has passed its test, and else goes through the host.
func Copy(dst, src mem.Buffer) error {
	if !dst.OnDevice() || !src.OnDevice() || dst.Allocation().Device == src.Allocation().Device {
		return staging.Copy(dst, src)
	}
	to, _ := dst.Allocation().Device.(*Device) // No other kind of Device has buffers that a program can get.
	from, _ := src.Allocation().Device.(*Device)
	err := cmp.Or(dst.Allocation().Verify(), src.Allocation().Verify())
	if err != nil {
		return err
	}
	p, err := from.allocationOf(src.Allocation())
	switch {
	case err != nil:
		return err
	case to.checkPeerAccess(from.ipc.self) != nil:
		return copyThroughHost(dst, src)
	case p.Exportable:
		return staging.Copy(dst, src)
	}
	return from.copyThroughRelay(dst, src)
}

// copyThroughRelay copies from memory of this GPU's that is managed, or is of the pool or virtual-memory
// allocators. Peer access covers only what cuMemAlloc returns.
func (d *Device) copyThroughRelay(dst, src mem.Buffer) (err error) {
	r := &d.relay
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.buffer == nil {
		r.buffer, err = d.alloc(OnDevice, mem.BounceSize)
		if err != nil {
			return copyThroughHost(dst, src)
		}
	}
	return copyThrough(r.buffer.Slice(0, r.buffer.Size), dst, src)
}

func copyThroughHost(dst, src mem.Buffer) error {
	return copyThrough(mem.Bytes(make([]byte, min(src.Len(), hostRelaySize))), dst, src)
}

// copyThrough copies src to dst in pieces, each of which passes through via.
func copyThrough(via, dst, src mem.Buffer) error {
	for at := 0; at < src.Len(); at += via.Len() {
		n := min(via.Len(), src.Len()-at)
		err := staging.Copy(via.Cut(0, n), src.Cut(at, n))
		if err != nil {
			return err
		}
		err = staging.Copy(dst.Cut(at, n), via.Cut(0, n))
		if err != nil {
			return err
		}
	}
	return nil
}
