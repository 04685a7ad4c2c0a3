package gpu

import (
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
)

// CUDA leaves it undefined what happens if memory is freed while another process maps it.
// So each peer that has been given an allocation counts as a user of it.

// unmapLimit is how long a peer has to close its mapping once it has been told to, or
// once its connection has ended. One that is stopped or dead keeps the memory no longer.
const unmapLimit = 5 * time.Second

// NewPage returns host memory that a peer can map.
func (*Device) NewPage(size int) (*mem.Page, error) {
	m, err := mapped.Allocate(size, false, true)
	if err != nil {
		return nil, err
	}
	return &mem.Page{Bytes: m.Data, File: m.File, Free: m.Free}, nil
}

// Retain implements mem.Device. A peer's mapping of pinned memory needs nothing of the owner's.
func (d *Device) Retain(e mem.Export, r mem.Receipt) (release func()) {
	s := &d.sharing
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.owned[e.Base]
	if m == nil || m.Kind != OnDevice {
		return func() {}
	}
	m.users++
	r.Page.Share()
	return func() { m.awaitUnmapping(r, sys.Now()) }
}

// awaitUnmapping ends a peer's use of the memory, or sets a timer to look at its receipt again.
func (m *Memory) awaitUnmapping(r mem.Receipt, began time.Duration) {
	waited := sys.Now() - began
	if !r.Signed() && waited < unmapLimit {
		time.AfterFunc(maxNap+waited/16, func() { m.awaitUnmapping(r, began) })
		return
	}
	r.Page.Close()
	d := m.device
	d.sharing.mu.Lock()
	last := m.users == 1
	if !last {
		m.users--
	}
	d.sharing.mu.Unlock()
	if last {
		d.later(func() { _ = d.Do(m.drop) }) // It fails only with the context.
	}
}
