package gpu

import (
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
)

// CUDA leaves it undefined what happens if memory is freed while another process maps it. So each peer that has
// been given an allocation holds a reference to it.

// unmapLimit is how long a peer has to close its mapping once it has been told to, or once its connection has
// ended. After that its reference is dropped, so a stopped or dead peer cannot hold the memory.
const unmapLimit = 5 * time.Second

// NewPage returns host memory that a peer can map.
func (*Device) NewPage(size int) (*mem.Page, error) {
	m, err := mapped.Allocate(size, false, true)
	if err != nil {
		return nil, err
	}
	return &mem.Page{Bytes: m.Data, File: m.File, Free: m.Free}, nil
}

// Retain implements mem.Device. Pinned memory needs no reference, since a peer's mapping of the file keeps its
// pages alive.
func (d *Device) Retain(e mem.Export, r mem.Receipt) (release func()) {
	s := &d.ipc
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.owned[e.Base]
	if m == nil || m.Kind != OnDevice {
		return func() {}
	}
	m.refs++
	r.Page.Share()
	return func() { m.awaitUnmapping(r, sys.Now()) }
}

// awaitUnmapping drops a peer's reference once the peer has unmapped the memory or unmapLimit has passed. Until
// then it sets a timer to check the receipt again.
func (m *Memory) awaitUnmapping(r mem.Receipt, began time.Duration) {
	waited := sys.Now() - began
	if !r.Unmapped() && waited < unmapLimit {
		time.AfterFunc(maxNap+waited/16, func() { m.awaitUnmapping(r, began) })
		return
	}
	r.Page.Close()
	d := m.device
	d.ipc.mu.Lock()
	last := m.refs == 1
	if !last {
		m.refs--
	}
	d.ipc.mu.Unlock()
	if last {
		d.whenUnparked(func() { _ = d.Do(m.unref) }) // This fails only if the context has failed.
	}
}
