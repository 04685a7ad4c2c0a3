package weft

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// Rights is a set of what peers may do to a region.
type Rights uint8

// The rights.
const (
	CanRead   Rights = 1 << iota // Get
	CanWrite                     // Put
	CanAtomic                    // atomic operations and signals
)

// String lists the rights, as in "read|write".
func (r Rights) String() string {
	var names []string
	for i, name := range [...]string{"read", "write", "atomic"} {
		if r&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, "|")
}

// Region is memory that peers can reach with its key, while this side calls
// nothing. Their writes are ordered with this side's own reads only by a
// signal, a message that follows a fence or a flush, or WaitUntil.
type Region struct {
	node    *Node
	address uintptr // This is where the memory starts.
	region  proto.Region
	closed  atomic.Bool
	waits   atomic.Uint32 // This counts the calls of WaitUntil.
	words   *gpuWords     // It is nil unless the memory is on a GPU.
}

// Allocate returns a region of size zeroed bytes, which start on a page and lie
// outside the Go heap. A peer that is connected by shared memory maps them, and
// then needs no help from this process. Pages are taken as they are first
// touched, and the region holds a file descriptor. If the process has none to
// spare, peers are served instead, and Remote.Mapped says why. If it has no
// mapping or address space to spare, Allocate fails with ErrLimit.
//
// Such a peer runs as the same user. If it goes around Weft, it can read the
// region whatever the rights, and write it unless they are CanRead alone. The
// rights of a region from Register hold against any peer.
func (n *Node) Allocate(size int, rights Rights) (*Region, error) {
	r, err := n.allocate(size, rights)
	if err != nil {
		return nil, fmt.Errorf("weft: allocate a region: %w", err)
	}
	return r, nil
}

func (n *Node) allocate(size int, rights Rights) (*Region, error) {
	if err := checkRegion(size, rights); err != nil {
		return nil, err
	}
	if have := sys.Memory(); have != 0 && uint64(size) > have {
		return nil, fmt.Errorf("%w: it would have %d bytes, and this machine has %d", ErrLimit, size, have)
	}
	memory, err := allocateMemory(size, rights, n.uses("shm"))
	if err != nil {
		return nil, err
	}
	r, err := n.openRegion(mem.Bytes(memory.Data), rights, memory)
	if err != nil {
		memory.Free()
	}
	return r, err
}

// allocateMemory falls back to private memory, which is served, if it cannot have the shared sort.
func allocateMemory(size int, rights Rights, share bool) (*mapped.Memory, error) {
	var unshared error
	if share {
		memory, err := mapped.Allocate(size, rights == CanRead, true)
		if err == nil {
			memory.Atomics = rights&CanAtomic != 0
			return memory, nil
		}
		unshared = err
	}
	memory, err := mapped.Allocate(size, false, false)
	if errors.Is(err, syscall.ENOMEM) {
		return nil, fmt.Errorf("%w: %w", ErrLimit, err)
	}
	if err != nil {
		return nil, err
	}
	memory.Unshared = unshared
	return memory, nil
}

// Register makes a region of the program's own memory, which must be one slice
// or be from package cuda, and must stay mapped until Close. This node's goroutines
// carry out the peers' operations on it, or over RDMA its devices do. For CanAtomic
// it must start at a multiple of 8 bytes.
func (n *Node) Register(buf Buffer, rights Rights) (*Region, error) {
	r, err := n.register(buf.mem(), rights)
	if err != nil {
		return nil, fmt.Errorf("weft: register a region: %w", err)
	}
	return r, nil
}

func (n *Node) register(buf mem.Buffer, rights Rights) (*Region, error) {
	switch err := checkRegion(buf.Len(), rights); {
	case err != nil:
		return nil, err
	case !buf.IsFlat() && !buf.IsCUDA():
		return nil, errors.New("the buffer is a Vector, and a region is one slice")
	case buf.IsCUDA() && buf.Allocation().Freed.Load():
		return nil, mem.ErrFreed
	case rights&CanAtomic != 0 && addressOf(buf)%8 != 0:
		return nil, fmt.Errorf("%w: for CanAtomic the memory must be aligned to 8 bytes", ErrAccess)
	case rights&CanAtomic != 0 && buf.OnDevice():
		if err := buf.Allocation().Device.NoAtomics(); err != nil {
			return nil, err
		}
	}
	return n.openRegion(buf, rights, nil)
}

// addressOf returns where a region's memory starts, for the processor that performs its atomic operations.
func addressOf(buf mem.Buffer) uintptr {
	if buf.OnDevice() {
		return buf.Address()
	}
	return mem.AddressOf(buf.Host())
}

func checkRegion(size int, rights Rights) error {
	switch {
	case size < 0:
		return fmt.Errorf("the size is %d", size)
	case size > wire.MaxMessage:
		return fmt.Errorf("%w: it would have %d bytes, and the most is %d", ErrLimit, size, wire.MaxMessage)
	case rights == 0 || wire.Rights(rights)&^wire.AllRights != 0:
		return fmt.Errorf("the rights are %#x, and must be one or more of CanRead, CanWrite and CanAtomic", uint8(rights))
	}
	return nil
}

func (n *Node) openRegion(buf mem.Buffer, rights Rights, memory *mapped.Memory) (*Region, error) {
	r := &Region{node: n, address: addressOf(buf)}
	r.region = proto.Region{Data: buf.Host(), Rights: wire.Rights(rights), Memory: memory}
	if buf.IsCUDA() {
		r.region.CUDA = buf
	}
	if buf.OnDevice() {
		r.words = newGPUWords(buf)
		r.region.OnClose = r.words.close
	}
	if buf.Len() > 0 && (n.uses("verbs") || n.uses("ofi")) {
		r.region.Extent = mrcache.Declare(buf)
	}
	_, _ = rand.Read(r.region.Key[:]) // It never fails.
	r.region.Key[0] = wire.KeyFormat
	if err := n.engine.Open(&r.region); err != nil {
		r.region.Extent.End()
		return nil, err
	}
	return r, nil
}

// Bytes returns the region's memory, or nil if that is on a GPU. If it came from
// Allocate, it must not be touched after Close, by the program or by an operation
// that has it as its buffer: the process would crash.
func (r *Region) Bytes() []byte { return r.region.Data }

// Key returns what a peer passes to Endpoint.Attach. It is at most 64 bytes, and
// can be sent by any means. It holds 184 random bits, and whoever has it and is
// connected to this node has the region's rights.
func (r *Region) Key() []byte { return slices.Clone(r.region.Key[:]) }

// Close refuses the region's key from now on, and frees its memory if that came
// from Allocate. It waits for no peer. Once it has returned, nothing that a
// peer sends lands in the memory, and no get succeeds with what it holds later.
// With CanAtomic, the pages go when the peers have unmapped them, or after a second.
// On a GPU it waits for the copies and atomic operations that have begun on the
// region, and up to a second for the calls of WaitUntil to read their words.
func (r *Region) Close() error {
	r.region.Close()
	if r.closed.Swap(true) {
		return fmt.Errorf("weft: close region: %w", net.ErrClosed)
	}
	if m := r.region.Memory; m != nil {
		m.Free()
	}
	return nil
}

// Atomic performs a on the word at offset, atomically with the peers' operations,
// and returns what the word held. It needs no right. Unlike a plain store, it
// wakes WaitUntil. An AtomicOr of 0 is a load. On a GPU it waits for a kernel
// of one thread, which is not ordered with any CUDA stream. If the GPU fails
// meanwhile, the error matches ErrMayHaveTakenEffect.
func (r *Region) Atomic(offset int, a Atomic) (old uint64, err error) {
	err = a.check()
	if err == nil {
		err = r.checkWord(offset, wordSize(a.Size))
	}
	if err == nil {
		old, err = r.apply(offset, a)
	}
	if err != nil {
		return 0, fmt.Errorf("weft: atomic operation on a local region: %w", err)
	}
	return old, nil
}

func (r *Region) apply(offset int, a Atomic) (old uint64, err error) {
	if r.region.CUDA.OnDevice() {
		return r.region.ApplyOnDevice(offset, a.change(), staging.Apply)
	}
	sys.RaceSync()
	old, err = r.region.Apply(offset, a.change())
	sys.RaceSync()
	return old, err
}

func (r *Region) checkWord(offset, size int) error {
	if !within(offset, size, r.region.Size()) {
		return outside(offset, size, r.region.Size())
	}
	if (r.address+uintptr(offset))&uintptr(size-1) != 0 {
		return misaligned(offset, size)
	}
	return nil
}

func within(offset, n, size int) bool {
	return uint(offset) <= uint(size) && uint(n) <= uint(size-offset)
}

func outside(offset, n, size int) error {
	return fmt.Errorf("%w: %d bytes at offset %d are out of bounds in a region of %d", ErrAccess, n, offset, size)
}

func misaligned(offset, size int) error {
	return fmt.Errorf("%w: the word at offset %d is not aligned to its %d bytes", ErrAccess, offset, size)
}
