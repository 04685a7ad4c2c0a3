package gpu

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

const (
	// keptExports bounds the cache of IPC handles. Making a handle takes 40 µs.
	keptExports = 4096

	// No more mappings are opened while maxUnreleased of them wait to be closed.
	maxUnreleased = 1024
)

// identity tells a peer whose memory it is given.
type identity struct {
	// Origin is random for each Device. By it a process recognizes its own tokens, which the driver would refuse
	// to open there.
	Origin  [16]byte
	GPU     libcuda.UUID
	Pattern libcuda.Handle // This opens the test pattern; see peertest.go.
}

// token is the payload of an IPCShare frame.
type token struct {
	Exporter identity
	Handle   libcuda.Handle
}

func (t token) encode() []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, t) // A token has a fixed size, so this cannot fail.
	return text
}

func decodeToken(text []byte) (t token, err error) {
	n, err := binary.Decode(text, binary.LittleEndian, &t)
	if err != nil || n != len(text) {
		return t, fmt.Errorf("the peer's handle has %d bytes, and Weft's have %d", len(text), binary.Size(t))
	}
	return t, nil
}

// byOrigin maps each origin of this process to its Device. Unlike opened, it can be read while a GPU is being opened.
var byOrigin sync.Map

// openDevices returns the Devices of this process.
func openDevices() (all []*Device) {
	for _, found := range byOrigin.Range {
		d, _ := found.(*Device)
		all = append(all, d)
	}
	return all
}

// local returns the Device of this process that has the identity, or nil.
func (id identity) local() *Device {
	found, _ := byOrigin.Load(id.Origin)
	d, _ := found.(*Device)
	return d
}

// ipcState holds the allocations that a GPU has exported to peers and imported from them.
type ipcState struct {
	mu      sync.Mutex
	self    identity
	exports map[uintptr]mem.Export           // This caches IPC handles by base address.
	owned   map[uintptr]*Memory              // This has the memory from Alloc by base address, until the driver frees it.
	release map[*mem.Allocation]func() error // These close the imports, and need the context to be current.
}

func (s *ipcState) init() {
	_, _ = rand.Read(s.self.Origin[:]) // It never fails.
	s.exports = map[uintptr]mem.Export{}
	s.owned = map[uintptr]*Memory{}
	s.release = map[*mem.Allocation]func() error{}
}

func (s *ipcState) owner(base uintptr) *Memory {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.owned[base]
}

var (
	errForeignPinned = errors.New("the buffer is pinned memory of another library's")
	errForeignLocal  = fmt.Errorf("%w: the peer is in this process, and its memory is another library's",
		mem.ErrNeedsBounce)
	errSmall = errors.New("an allocation of up to 64 KiB lies among others, " +
		"which a peer that mapped it could reach")
	errUnreleased = fmt.Errorf("%w: too many old mappings wait for parked streams before they can close",
		mem.ErrLater)
	errManaged      = errors.New("CUDA IPC cannot export managed memory")
	errUnexportable = fmt.Errorf("%w: it is of the pool or virtual-memory allocators", mem.ErrNeedsBounce)
)

// Export describes the allocation that a lies in.
func (d *Device) Export(a *mem.Allocation) (e mem.Export, err error) {
	if err := a.Err(); err != nil {
		return e, err
	}
	s := &d.ipc
	if a.Host != nil {
		if m := s.owner(a.Address); m != nil && a.Size <= m.Size {
			return m.export, nil
		}
		return e, errForeignPinned
	}
	s.mu.Lock()
	if m := s.owned[a.Address]; m != nil && a.ID == 0 {
		e = m.export
	}
	s.mu.Unlock()
	if e.Token != nil {
		return e, nil
	}
	return d.lookUpExport(a)
}

// lookUpExport asks the driver which allocation a lies in. That is needed at each use of another
// library's memory, since the library may have freed it and been given its address again.
func (d *Device) lookUpExport(a *mem.Allocation) (e mem.Export, err error) {
	s := &d.ipc
	p, err := d.allocationOf(a)
	switch {
	case err != nil:
		return e, err
	case p.Managed:
		return e, errManaged
	case !p.Exportable:
		return e, errUnexportable
	case p.Size%blockSize != 0 && s.owner(p.Base) != nil:
		return e, errSmall
	}
	s.mu.Lock()
	e, t := s.exports[p.Base], token{Exporter: s.self}
	s.mu.Unlock()
	if e.ID == p.ID {
		return e, nil
	}
	if err := d.doWatched(func() (err error) { t.Handle, err = libcuda.Export(p.Base); return err }); err != nil {
		return mem.Export{}, err
	}
	e = mem.Export{ID: p.ID, Base: p.Base, Size: p.Size, Token: t.encode()}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.exports) >= keptExports {
		clear(s.exports)
	}
	s.exports[e.Base] = e
	if m := s.owned[e.Base]; m != nil {
		m.export = e
	}
	return e, nil
}

// allocationOf describes the driver's allocation that contains a. It fails with mem.ErrFreed if that is gone.
func (d *Device) allocationOf(a *mem.Allocation) (libcuda.Pointer, error) {
	p, err := d.describe(a.Address)
	if err == nil && (p.ID == 0 || a.ID != 0 && a.ID != p.ID || a.Size > p.Size-int(a.Address-p.Base)) {
		err = mem.ErrFreed
	}
	return p, err
}

func (d *Device) describe(address uintptr) (libcuda.Pointer, error) {
	defer d.watched.enter().Add(-1)
	return libcuda.Describe(address)
}

// Holds reports whether an export's memory is still allocated.
func (d *Device) Holds(e mem.Export) bool {
	if e.ID&segmentIDs != 0 {
		now, err := d.FindSegment(e.Base)
		return err == nil && now.ID == e.ID
	}
	if m := d.ipc.owner(e.Base); m != nil && m.Freed.Load() {
		return false
	} else if e.Token == nil {
		return m != nil && m.Kind == Pinned && m.export.ID == e.ID
	}
	return d.Identifies(e.Base, e.ID)
}

// Import maps a peer's allocation. It takes the size from the driver, and does not trust the peer for it.
func (d *Device) Import(text []byte) (*mem.Allocation, error) {
	t, err := decodeToken(text)
	if err != nil {
		return nil, err
	}
	err = d.checkPeerAccess(t.Exporter)
	if err != nil {
		return nil, err
	}
	if owner := t.Exporter.local(); owner != nil {
		return d.importLocal(owner, text)
	}
	a := &mem.Allocation{Device: d, OnOtherGPU: t.Exporter.GPU != d.ipc.self.GPU}
	return d.openMapping(a, func() (err error) {
		a.Address, err = libcuda.Import(t.Handle)
		switch {
		case libcuda.HasCode(err, libcuda.AlreadyMapped) || libcuda.HasCode(err, libcuda.OutOfMemory):
			return fmt.Errorf("%w: %w", mem.ErrLater, err) // An older mapping may be about to close.
		case err != nil:
			return fmt.Errorf("the peer's allocation cannot be opened here: %w", err)
		}
		p, _ := libcuda.Describe(a.Address)
		a.Size = max(p.Size-int(a.Address-p.Base), 0)
		return nil
	}, func() error { return libcuda.Unimport(a.Address) })
}

// importLocal is Import for a token of owner, which is in this same process. Like a mapping, it keeps the memory
// from being freed, so it works only for memory that Weft has allocated.
func (d *Device) importLocal(owner *Device, token []byte) (*mem.Allocation, error) {
	m, size := owner.ipc.hold(token)
	if m == nil {
		return nil, errForeignLocal
	}
	a := &mem.Allocation{Device: d, Address: m.Address, Size: size, OnOtherGPU: owner != d}
	d.ipc.mu.Lock()
	defer d.ipc.mu.Unlock()
	d.ipc.release[a] = func() error { return owner.Do(m.unref) }
	return a, nil
}

// hold adds a reference to the memory from Alloc that has a token, and returns it with the size of its
// allocation. It returns nil if there is none.
func (s *ipcState) hold(token []byte) (m *Memory, size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.owned {
		if bytes.Equal(m.export.Token, token) {
			m.refs++
			return m, m.export.Size
		}
	}
	return nil, 0
}

// Pin pins a mapping of a peer's file.
func (d *Device) Pin(host []byte) (*mem.Allocation, error) {
	if len(host) == 0 {
		return nil, errors.New("the peer's memory is empty")
	}
	a := &mem.Allocation{Device: d, Size: len(host), Host: host}
	return d.openMapping(a, func() (err error) {
		a.Address, err = libcuda.Pin(host)
		return err
	}, func() error { return libcuda.Unpin(host) })
}

// openMapping runs open, which fills in a, and remembers release for Release.
func (d *Device) openMapping(a *mem.Allocation, open, release func() error) (*mem.Allocation, error) {
	if d.parking.backlog() >= maxUnreleased {
		return nil, errUnreleased
	}
	if err := d.doWatched(open); err != nil {
		return nil, err
	}
	d.ipc.mu.Lock()
	defer d.ipc.mu.Unlock()
	d.ipc.release[a] = release
	return a, nil
}

// Release undoes Import or Pin in the background, since that waits for the GPU.
func (d *Device) Release(a *mem.Allocation, done func()) {
	d.ipc.mu.Lock()
	release := d.ipc.release[a]
	delete(d.ipc.release, a)
	d.ipc.mu.Unlock()
	if release == nil {
		done()
		return
	}
	d.whenUnparked(func() {
		_ = d.Do(release) // This fails only if the context has failed.
		done()
	})
}
