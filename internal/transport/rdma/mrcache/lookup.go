package mrcache

import (
	"errors"
	"runtime"
	"slices"
	"weak"

	"github.com/weftcomm/weft/internal/mem"
)

// minRegistered is the smallest piece of host memory that is worth a registration of its own.
const minRegistered = 32 << 10

// ErrSmall says that host memory is quicker to copy than to register.
var ErrSmall = errors.New("the piece is too small to register")

// Miss is a registration that a Cache lacks. It holds nothing, so it can be dropped unused.
type Miss struct {
	Range // This may be wider than the buffer that was looked up.

	// Quick says that Register is brief, so that it may run under an endpoint's lock. If that fails with
	// ENOMEM, it is worth another try with Quick cleared.
	Quick bool

	cache  *Cache
	access Access
	keep   bool // The registration may be cached.

	// At most one of these is set.
	within     *Extent
	allocation *mem.Allocation
	anchor     *byte // This is a byte of a plain slice, which may be in Go's heap.

	// These are set for an allocation.
	driver GPU
	id     uint64
}

// Lookup returns a registration, for this side's device alone, of a buffer that is one slice or is from
// Allocation.Slice. The caller keeps the buffer alive until Release. If the Cache has neither a registration
// nor an error to give, it returns a Miss.
func (c *Cache) Lookup(buf mem.Buffer, access Access) (*Ref, Miss, error) {
	access.Relaxed = access.Relaxed && access.Write
	r := rangeOf(buf)
	miss := Miss{Range: r, cache: c, access: access}
	if buf.IsCUDA() {
		if err := miss.locate(buf); err != nil {
			return nil, Miss{}, err
		}
	}
	if p := c.find(r, access, miss.id); p != nil {
		p, err := p.orError()
		return p, Miss{}, err
	}
	if !buf.IsCUDA() {
		if err := miss.place(buf.Flat()); err != nil {
			return nil, Miss{}, err
		}
	}
	miss.Quick = miss.small() && !c.behindWithClosing()
	return nil, miss, nil
}

// place finds what keeps a plain slice in place, and widens m to its Extent if it has one.
func (m *Miss) place(p []byte) error {
	m.within = extentAround(m.Range)
	switch {
	case m.within != nil:
		m.Range, m.keep = m.within.Range, true
	case m.Size < minRegistered:
		return ErrSmall
	default:
		// The runtime lists an object's weak pointers until it dies, so few of its bytes may have one.
		m.anchor = &p[-m.Address%minRegistered]
	}
	return nil
}

// locate asks the driver about CUDA memory, and widens m to its allocation if that can be cached.
func (m *Miss) locate(buf mem.Buffer) error {
	m.allocation, m.driver = buf.Allocation(), gpuOf(buf)
	e, steady, err := m.driver.Locate(m.allocation)
	m.id = e.ID
	if whole := (Range{e.Base, e.Size, m.GPU}); steady && whole.covers(m.Range) {
		m.Range, m.keep = whole, true
	}
	return err
}

// Register makes the registration, which takes time in proportion to its size. It does not touch the memory,
// so it may outlast the operation that needed it.
func (m Miss) Register() (*Ref, error) {
	c := m.cache
	p := &Ref{Range: m.Range, Access: m.access, cache: c, within: m.within, id: m.id, driver: m.driver}
	keep := m.keep || m.anchor != nil && c.watchHeap(p, m.anchor)
	if keep && !m.Quick {
		defer c.takeTurn(m.Range, m.access)()
		if shared := c.find(m.Range, m.access, m.id); shared != nil {
			p.cleanup.Stop()
			return shared.orError()
		}
	}
	if !m.Quick && c.behindWithClosing() {
		c.awaitClosed(everyRef)
	}
	// A GPU that refuses a registration once would refuse each time, and slowly, so its failures are cached too.
	p.err = c.open(p, m.Quick)
	if keep && (p.err == nil || m.GPU != nil) {
		c.insert(p, m.allocation)
	} else {
		p.cleanup.Stop()
	}
	runtime.KeepAlive(m.anchor) // Its cleanup must find p in the cache.
	return p.orError()
}

// opening is a slow registration that is being made, or is next.
type opening struct {
	Range
	access Access
	done   chan struct{}
}

// takeTurn waits for the earliest slow registration that could serve r. So the endpoints that send one
// buffer at once share one registration of it. The caller ends its turn with the returned function.
func (c *Cache) takeTurn(r Range, access Access) (end func()) {
	mine := &opening{r, access, make(chan struct{})}
	c.mu.Lock()
	earlier := slices.Clone(c.opening)
	c.opening = append(c.opening, mine)
	c.mu.Unlock()
	for _, other := range earlier {
		if other.covers(r) && (other.access == access || !access.Write) {
			<-other.done
			break // If its result is not cached, the others do not wait in line.
		}
	}
	return func() {
		close(mine.done)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.opening = slices.DeleteFunc(c.opening, func(other *opening) bool { return other == mine })
	}
}

func (p *Ref) orError() (*Ref, error) {
	if p.err != nil {
		return nil, p.err
	}
	return p, nil
}

// watchHeap reports whether anchor, a byte of p's, is in Go's heap. If so, p is dropped when that object is freed.
func (c *Cache) watchHeap(p *Ref, anchor *byte) (inHeap bool) {
	defer func() { _ = recover() }() // AddCleanup panics if anchor is not in Go's memory.
	p.cleanup = runtime.AddCleanup(anchor, c.drop, p)
	if p.cleanup == (runtime.Cleanup{}) {
		return false // It is a global variable, which may be read-only.
	}
	p.object = weak.Make(anchor)
	return true
}
