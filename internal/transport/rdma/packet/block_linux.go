package packet

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

const (
	// OwnSize is the size of the block that a link has to itself, so that no other link can keep it from sending.
	OwnSize = 16 << 10

	// SlabSize is the size of a block that is leased. A node has at most maxSlabs, and keeps spareSlabs unused.
	SlabSize   = 256 << 10
	maxSlabs   = 256
	spareSlabs = 4

	// leaseDelay is how long no new slab is tried after one could not be had.
	leaseDelay = time.Second
)

var errNoSlab = fmt.Errorf("%w: the node's %d MiB of send buffers are in use", headroom.ErrLimit, maxSlabs*SlabSize>>20)

// Block is memory outside Go's heap that is registered with some of a Port's devices. It has one holder at a time.
type Block struct {
	Bytes []byte

	port *Port
	refs atomic.Int32

	// These are indexed by Attachment.Slot. They change under the pool's lock, and the holder reads without it
	// those of the devices on which it has a rail.
	keys     [MaxDevices]Key
	releases [MaxDevices]func()
}

// blockPool has all the blocks of a Port. Nothing slow runs under its lock.
type blockPool struct {
	mu      sync.Mutex
	all     map[*Block]struct{}
	spare   []*Block
	slabs   int
	closed  bool
	failure error // This is why the last slab could not be had, at failedAt.

	failedAt time.Duration
}

func (p *Port) newBlock(size int) (*Block, error) {
	bytes, err := headroom.MapPrivate(size)
	if err != nil {
		return nil, err
	}
	b, pool := &Block{Bytes: bytes, port: p}, &p.memory
	b.refs.Store(1)
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if pool.all == nil {
		pool.all = map[*Block]struct{}{}
	}
	pool.all[b] = struct{}{}
	return b, nil
}

// Lease returns a block of SlabSize that is registered with the devices in those slots. The caller must Release it.
func (p *Port) Lease(slots ...int) (*Block, error) {
	pool := &p.memory
	b, err := pool.reserve()
	if err != nil {
		return nil, err
	}
	if b == nil {
		b, err = p.newBlock(SlabSize)
	}
	for _, slot := range slots {
		if err == nil {
			err = b.Register(slot)
		}
	}
	if err == nil {
		return b, nil
	}
	if b != nil {
		b.free()
	}
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.slabs--
	pool.failure, pool.failedAt = err, sys.Now()
	return nil, err
}

// reserve returns a spare slab. If it returns neither that nor an error, it has counted one that is to be made.
func (pool *blockPool) reserve() (*Block, error) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	switch last := len(pool.spare) - 1; {
	case last >= 0:
		b := pool.spare[last]
		pool.spare = pool.spare[:last]
		b.refs.Store(1)
		return b, nil
	case pool.slabs == maxSlabs:
		return nil, errNoSlab
	case pool.failure != nil && sys.Now()-pool.failedAt < leaseDelay:
		return nil, pool.failure
	}
	pool.slabs++
	return nil, nil //nolint:nilnil // The caller makes the slab, with no lock.
}

// Register registers the block with the device in a slot, unless it is already. The holder has a rail on that.
func (b *Block) Register(slot int) error {
	if b.releases[slot] != nil {
		return nil
	}
	key, release, err := b.port.device(slot).Register(b.Bytes)
	if err != nil {
		return err
	}
	b.port.memory.mu.Lock()
	defer b.port.memory.mu.Unlock()
	b.keys[slot], b.releases[slot] = key, release
	return nil
}

// Key returns the block's key for the device in a slot.
func (b *Block) Key(slot int) Key { return b.keys[slot] }

// Release gives the block back. It may be called on any goroutine.
func (b *Block) Release() {
	if b.refs.Add(-1) == 0 && (len(b.Bytes) != SlabSize || !b.port.memory.keep(b)) {
		b.free()
	}
}

// keep makes a slab a spare one, or else takes it out of the count.
func (pool *blockPool) keep(b *Block) bool {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if pool.closed || len(pool.spare) == spareSlabs {
		pool.slabs--
		return false
	}
	pool.spare = append(pool.spare, b)
	return true
}

func (b *Block) free() {
	pool := &b.port.memory
	pool.mu.Lock()
	delete(pool.all, b)
	releases := b.releases
	pool.mu.Unlock()
	for _, release := range releases {
		if release != nil {
			release()
		}
	}
	headroom.Unmap(b.Bytes)
}

// forget ends the registrations with the device in a slot.
func (pool *blockPool) forget(slot int) {
	var releases []func()
	pool.mu.Lock()
	for b := range pool.all {
		if b.releases[slot] != nil {
			releases = append(releases, b.releases[slot])
			b.releases[slot] = nil
		}
	}
	pool.mu.Unlock()
	for _, release := range releases {
		release()
	}
}

func (pool *blockPool) close() {
	pool.mu.Lock()
	spare := pool.spare
	pool.spare, pool.closed = nil, true
	pool.mu.Unlock()
	for _, b := range spare {
		b.free()
	}
}
