package gpu

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Where PCIe peer access is broken, as by an IOMMU that translates, a mapping of another
// GPU's memory opens, copies from it succeed, and their bytes are wrong. So each Device
// keeps a test pattern for its peers, and reads the pattern of another GPU before it maps
// anything else of that GPU's.

const (
	patternSize = mem.ChunkSize

	// proofWait is how long the first transfer from a GPU waits for the proof. If that
	// takes longer it goes on, and transfers are staged meanwhile.
	proofWait = 100 * time.Millisecond

	// maxProofs bounds the GPUs that are remembered, whose names come from peers.
	maxProofs = 1024
)

type proofs struct {
	// block starts with this GPU's pattern. The peers' patterns are copied to the bytes after that.
	block   *Memory
	unready error // This says why there is no pattern.

	mu    sync.Mutex
	byGPU map[libcuda.UUID]*proof
}

// proof is one test of the way from another GPU.
type proof struct {
	done chan struct{}
	err  error // It is set before done is closed.
}

var (
	errWrongBytes = errors.New("peer access between the two GPUs is broken, as it is over PCIe with an IOMMU " +
		"that translates or with ACS")
	errUnproven = fmt.Errorf("%w: the test of peer access to its GPU is not over", mem.ErrLater)
)

// pattern returns the test pattern of the Device with that origin.
func pattern(origin [16]byte) []byte {
	var seed [32]byte
	copy(seed[:], origin[:])
	p := make([]byte, patternSize)
	_, _ = rand.NewChaCha8(seed).Read(p) // It never fails.
	return p
}

// writePattern makes the pattern that this Device's tokens name.
func (d *Device) writePattern() error {
	block, err := d.Alloc(OnDevice, 2*patternSize)
	if err != nil {
		return err
	}
	d.proofs.block = block
	self := &d.sharing.self
	err = staging.Copy(block.Slice(0, patternSize), mem.Bytes(pattern(self.Origin)))
	if err != nil {
		return err
	}
	return d.Do(func() (err error) {
		self.Pattern, err = libcuda.Export(block.Address)
		return err
	})
}

// trust says why this GPU may not read the memory of the giver's, if it may not.
func (d *Device) trust(giver identity) error {
	if giver.GPU == d.sharing.self.GPU {
		return nil
	}
	if d.proofs.unready != nil {
		return fmt.Errorf("peer access cannot be tested: %w", d.proofs.unready)
	}
	p, begun := d.proofOf(giver)
	if begun {
		select {
		case <-p.done:
		case <-time.After(proofWait):
		}
	}
	select {
	case <-p.done:
		return p.err
	default:
		return errUnproven
	}
}

// proofOf returns the proof for the giver's GPU, and begins it if there is none. A proof runs
// while no stream is parked, since the first mapping of another GPU may wait for all work.
// Such calls run one at a time, so the proofs can share one block.
func (d *Device) proofOf(giver identity) (p *proof, begun bool) {
	all := &d.proofs
	all.mu.Lock()
	defer all.mu.Unlock()
	p = all.byGPU[giver.GPU]
	if p != nil {
		return p, false
	}
	if all.byGPU == nil || len(all.byGPU) >= maxProofs {
		all.byGPU = map[libcuda.UUID]*proof{}
	}
	p = &proof{done: make(chan struct{})}
	all.byGPU[giver.GPU] = p
	d.later(func() {
		defer close(p.done)
		p.err = d.readPattern(giver)
		if p.err != nil && !errors.Is(p.err, errWrongBytes) {
			// The fault may be that one process's, so the next allocation tries again.
			all.mu.Lock()
			defer all.mu.Unlock()
			delete(all.byGPU, giver.GPU)
		}
	})
	return p, true
}

// readPattern copies the giver's pattern in both ways that a transfer can take.
func (d *Device) readPattern(giver identity) error {
	var source uintptr
	err := d.Do(func() (err error) {
		source, err = libcuda.Import(giver.Pattern)
		return err
	})
	if err != nil {
		return fmt.Errorf("the peer's GPU cannot be reached from this one: %w", err)
	}
	defer func() { _ = d.Do(func() error { return libcuda.Unimport(source) }) }() // It fails only with the context.
	q, err := d.NewQueue()
	if err != nil {
		return err
	}
	defer q.Close()

	scratch := d.proofs.block.Slice(patternSize, patternSize)
	moves := []mem.Move{{Dst: scratch.Address(), Src: source, Len: patternSize}}
	want, got := pattern(giver.Origin), make([]byte, patternSize)
	// The copy engine goes first, since a kernel that faults ends the context.
	for _, way := range []struct {
		name string
		copy func([]mem.Move) error
	}{{"the copy engine", q.Copy}, {"a kernel", q.Gather}} {
		zeroErr := q.Zero(moves)
		copyErr := way.copy(moves)
		q.Wait(q.Mark())
		_, queueErr := q.Reached()
		err = cmp.Or(zeroErr, copyErr, queueErr, staging.Copy(mem.Bytes(got), scratch))
		if err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("%s read a test pattern wrongly: %w", way.name, errWrongBytes)
		}
	}
	return nil
}
