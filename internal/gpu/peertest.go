package gpu

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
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
// anything else of that GPU's. The GPUs of one process reach each other in another way,
// by cuCtxEnablePeerAccess, which has a test of its own.

const (
	patternSize = mem.ChunkSize

	// peerTestWait is how long the first transfer from a GPU waits for the test. A slower test goes on in the
	// background, and transfers are staged meanwhile.
	peerTestWait = 100 * time.Millisecond

	// maxPeerTests bounds the results that are remembered, since the UUIDs that they are kept by come from
	// peers.
	maxPeerTests = 1024

	// maxKeptPatterns bounds the mappings of other GPUs' patterns that stay open.
	maxKeptPatterns = 64
)

type peerTests struct {
	// block starts with this GPU's pattern. The peers' patterns are copied to the bytes after that.
	block      *Memory
	patternErr error // This says why there is no pattern, if there is none.

	keptPatterns int // Only a test under way uses this.

	mu     sync.Mutex
	byPeer map[testedPeer]*peerTest
}

// testedPeer is what a test's result holds for.
type testedPeer struct {
	gpu   libcuda.UUID
	local *Device // This is nil for the GPU's memory in other processes.
}

// peerTest is one test of reading another GPU's memory.
type peerTest struct {
	done chan struct{}
	err  error // It is set before done is closed.
}

// ErrWrongBytes is the error of a test that has read other bytes than the pattern's.
var ErrWrongBytes = errors.New("peer access between the two GPUs is broken, as it is over PCIe with an IOMMU " +
	"that translates or with ACS")

var errUntested = fmt.Errorf("%w: the test of peer access to its GPU is not over", mem.ErrLater)

// pattern returns the test pattern of the Device with that origin.
func pattern(origin [16]byte) []byte {
	var seed [32]byte
	copy(seed[:], origin[:])
	p := make([]byte, patternSize)
	_, _ = rand.NewChaCha8(seed).Read(p) // It never fails.
	return p
}

// writePattern puts this Device's pattern in GPU memory, and exports it for the Device's tokens.
func (d *Device) writePattern() error {
	block, err := d.Alloc(OnDevice, 2*patternSize)
	if err != nil {
		return err
	}
	d.peerTests.block = block
	self := &d.ipc.self
	err = staging.Copy(block.Slice(0, patternSize), mem.Bytes(pattern(self.Origin)))
	if err != nil {
		return err
	}
	return d.Do(func() (err error) {
		self.Pattern, err = libcuda.Export(block.Address)
		return err
	})
}

// TestPeer is checkPeerAccess for another GPU of this process, and waits for as long as the test takes.
func (d *Device) TestPeer(peer *Device) error { return d.awaitPeerTest(peer.ipc.self, math.MaxInt64) }

// checkPeerAccess returns an error unless this GPU is known to read the exporter's GPU correctly.
func (d *Device) checkPeerAccess(exporter identity) error { return d.awaitPeerTest(exporter, 0) }

// awaitPeerTest returns the result of a test. It waits as long as patience, or peerTestWait if it begins the test.
func (d *Device) awaitPeerTest(exporter identity, patience time.Duration) error {
	peer := testedPeer{exporter.GPU, exporter.local()}
	if peer.local == d || peer.local == nil && peer.gpu == d.ipc.self.GPU {
		return nil
	}
	if peer.local != nil {
		peer.gpu = peer.local.ipc.self.GPU
	}
	err := cmp.Or(d.peerTests.patternErr, cmp.Or(peer.local, d).peerTests.patternErr)
	if err != nil {
		return fmt.Errorf("peer access cannot be tested: %w", err)
	}
	p, begun := d.peerTestFor(peer, exporter)
	if begun {
		patience = max(patience, peerTestWait)
	}
	if patience > 0 {
		select {
		case <-p.done:
		case <-time.After(patience):
		}
	}
	select {
	case <-p.done:
		return p.err
	default:
		return errUntested
	}
}

// peerTestFor returns the test of the exporter's GPU, and begins one if there is none. A test runs while no
// stream is parked, since the first mapping of another GPU may wait for all work. Such calls run one at a time,
// so the tests can share one block.
func (d *Device) peerTestFor(peer testedPeer, exporter identity) (p *peerTest, begun bool) {
	all := &d.peerTests
	all.mu.Lock()
	defer all.mu.Unlock()
	p = all.byPeer[peer]
	if p != nil {
		return p, false
	}
	if all.byPeer == nil || len(all.byPeer) >= maxPeerTests {
		all.byPeer = map[testedPeer]*peerTest{}
	}
	p = &peerTest{done: make(chan struct{})}
	all.byPeer[peer] = p
	d.whenUnparked(func() {
		defer close(p.done)
		if peer.local != nil {
			p.err = d.testLocal(peer.local)
		} else {
			p.err = d.testProcess(exporter)
		}
		if libcuda.HasCode(p.err, libcuda.OutOfMemory) {
			p.err = fmt.Errorf("%w: %w", mem.ErrLater, p.err)
		}
		// Any other fault may pass, or lie with one process and not with its GPU, so the next import tests again.
		lasting := errors.Is(p.err, ErrWrongBytes) || peer.local != nil && libcuda.LacksPeerAccess(p.err)
		if p.err != nil && !lasting {
			all.mu.Lock()
			defer all.mu.Unlock()
			delete(all.byPeer, peer)
		}
	})
	return p, true
}

// testLocal enables peer access to another GPU of this process, and tests it.
func (d *Device) testLocal(peer *Device) error {
	var changed bool
	err := d.Do(func() (err error) {
		changed, err = libcuda.EnablePeerAccess(peer.context)
		return err
	})
	if err != nil {
		return fmt.Errorf("GPU %d cannot be reached from GPU %d: %w", peer.Ordinal, d.Ordinal, err)
	}
	err = d.readPattern(peer.peerTests.block.Address, peer.ipc.self.Origin)
	if err != nil && changed {
		// Otherwise the copies of other libraries would take the broken path too.
		_ = d.Do(func() error { return libcuda.DisablePeerAccess(peer.context) }) // The first error says more.
	}
	return err
}

// testProcess tests access to the GPU of another process.
func (d *Device) testProcess(exporter identity) error {
	var source uintptr
	err := d.Do(func() (err error) {
		source, err = libcuda.Import(exporter.Pattern)
		return err
	})
	if err != nil {
		return fmt.Errorf("the peer's GPU cannot be reached from this one: %w", err)
	}
	err = d.readPattern(source, exporter.Origin)
	if err == nil && d.peerTests.keptPatterns < maxKeptPatterns {
		// The driver disables peer access with the last mapping, and the next might then enable it while a stream
		// is parked. So this one stays open.
		d.peerTests.keptPatterns++
		return nil
	}
	_ = d.Do(func() error { return libcuda.Unimport(source) }) // This fails only if the context has failed.
	return err
}

// readPattern checks the pattern at source by both means that a transfer can use: a copy engine and a kernel.
func (d *Device) readPattern(source uintptr, origin [16]byte) error {
	q, err := d.NewQueue()
	if err != nil {
		return err
	}
	defer q.Close()

	scratch := d.peerTests.block.Slice(patternSize, patternSize)
	moves := []mem.Move{{Dst: scratch.Address(), Src: source, Len: patternSize}}
	want, got := pattern(origin), make([]byte, patternSize)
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
			return fmt.Errorf("%s read a test pattern wrongly: %w", way.name, ErrWrongBytes)
		}
	}
	return nil
}
