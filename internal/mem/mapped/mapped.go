// Package mapped shares the memory of an allocated region between its owner and the peers on the same host. The
// owner holds a Memory, and each peer maps it as a View.
//
// The memory starts with a header, in which the owner says whether the region has closed, and which bytes a
// sleeping goroutine waits on. A peer that can write the data can write the header too, so the owner trusts
// nothing in it except as a hint of when to free pages, and of which words to look at.
package mapped

import (
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// headerSize is the largest page size, so that the data starts on a page.
const headerSize = 64 << 10

type header struct {
	closed *atomic.Uint64
	watch  *atomic.Uint64 // This is 0 if nobody waits, and otherwise a new number for each Watch.
	lo, hi *atomic.Uint64 // These bound the watched bytes.

	wiped   *atomic.Uint64 // It is set just before the data is zeroed.
	writers *atomic.Uint64 // This counts the writable views.

	everywhere *atomic.Uint64 // This marks all of the watched bytes as written.
	markBytes  []byte         // These hold a bit for each bucket; see watch.go.
}

func (h *header) marks(i int) *atomic.Uint64 { return mem.Word(h.markBytes[8*i:]) }

func headerOf(whole []byte) header {
	word := func(i int) *atomic.Uint64 { return mem.Word(whole[8*i:]) }
	return header{
		closed: word(0), watch: word(1), lo: word(2), hi: word(3), wiped: word(4), writers: word(5),
		everywhere: word(15), markBytes: whole[128:][:8*markWords], // Writers keep off the line that all of them read.
	}
}

// Memory is the owner's side. Its methods are called one at a time.
type Memory struct {
	Data []byte

	// File is what a peer maps, or -1.
	File int

	// The owner sets these.
	Unshared error // This says why there is no File, if one was wanted.
	Atomics  bool  // Peers may perform atomic operations on Data.

	Offered atomic.Bool // The owner sets it once a peer has been given the File.

	whole   []byte
	header  header
	watches uint64
}

// Allocate returns size zeroed bytes that start on a page. If share is set they have a File, which peers can
// only read if readOnly is set.
func Allocate(size int, readOnly, share bool) (m *Memory, err error) {
	m = &Memory{File: -1}
	if share {
		err = headroom.DescriptorsFor(headroom.Optional, 1)
		if err != nil {
			return nil, err
		}
		m.File, m.whole, err = headroom.CreateShared(headerSize+size, readOnly)
	} else {
		m.whole, err = headroom.MapPrivate(headerSize + size)
	}
	if err != nil {
		return nil, err
	}
	m.Data, m.header = m.whole[headerSize:], headerOf(m.whole)
	return m, nil
}

// Revoke tells the peers that the region has closed.
func (m *Memory) Revoke() {
	m.header.closed.Store(1)
	sys.RaceFence()
}

// maxLinger is how long a closed region's pages wait for a peer that has stopped or died to unmap them.
const maxLinger = time.Second

// Free zeroes the memory and gives it back, after Revoke, even if a peer still maps it.
//
// An atomic operation that began before Revoke must find its word unchanged. So if peers may perform atomic
// operations, a timer frees the memory once they have unmapped it or maxLinger has passed.
func (m *Memory) Free() { m.freeWhenUnmapped(0) }

func (m *Memory) freeWhenUnmapped(waited time.Duration) {
	if m.Atomics && waited < maxLinger && m.header.writers.Load() != 0 {
		pause := min(max(waited, time.Millisecond), maxLinger-waited)
		time.AfterFunc(pause, func() { m.freeWhenUnmapped(waited + pause) })
		return
	}
	if m.File >= 0 {
		m.wipe()
		sys.Close(m.File)
	}
	headroom.Unmap(m.whole)
}

func (m *Memory) wipe() {
	m.header.wiped.Store(1)
	freed := sys.FreePages(m.Data)
	if !freed && m.Offered.Load() {
		sys.ClearPages(m.File, m.whole, headerSize)
	}
}

// View is a peer's side. It is safe for concurrent use. Data and the header may
// be used only between Enter and Leave.
type View struct {
	Data []byte

	// Moved counts what is copied. Several views may be given one, before their first use.
	Moved *Moved

	users    atomic.Int64 // This counts the callers between Enter and Leave. Close adds closedBias.
	header   header
	reported atomic.Uint64 // This is the last watch for which Wakes has returned true.
	unmapped atomic.Bool
	whole    []byte
	quota    *Quota
	writable bool
}

// Moved counts the bytes that were copied. Each addition is also the memory barrier that must follow a copy. A
// put of one word needs no barrier, and is not counted, since counting would slow it by a quarter.
type Moved struct{ Put, Got atomic.Uint64 }

// closedBias makes View.users negative once the view has closed.
const closedBias = -1 << 62

// Open maps the File of a Memory with size bytes of Data, within the quota of the
// peer that passed it.
func Open(file, size int, writable bool, quota *Quota) (*View, error) {
	if err := quota.reserve(headerSize + size); err != nil {
		return nil, err
	}
	whole, err := headroom.MapShared(headroom.Optional, file, headerSize+size, writable)
	if err != nil {
		quota.release(headerSize + size)
		return nil, err
	}
	v := &View{Data: whole[headerSize:], Moved: new(Moved), header: headerOf(whole), whole: whole, quota: quota}
	if writable {
		v.writable = true
		v.header.writers.Add(1)
	}
	return v, nil
}

// Enter keeps the mapping in place until Leave. It reports false if the view has closed.
func (v *View) Enter() bool {
	sys.RaceSync()
	if v.users.Add(1) < 0 {
		v.Leave()
		return false
	}
	return true
}

// Leave ends an Enter that succeeded, and reports whether the view is still open.
func (v *View) Leave() (open bool) {
	sys.RaceSync()
	users := v.users.Add(-1)
	if users == closedBias {
		v.unmap()
	}
	return users >= 0
}

// Close unmaps the memory when its last user has left. It is called once.
func (v *View) Close() {
	if v.users.Add(closedBias) == closedBias {
		v.unmap()
	}
}

func (v *View) unmap() {
	if v.unmapped.Swap(true) {
		return
	}
	if v.writable {
		v.header.writers.Add(^uint64(0))
	}
	if len(v.whole) >= slowUnmap {
		unmapLater(v)
	} else {
		v.release()
	}
}

// release gives the view's addresses back to the system, and its size to its quota.
func (v *View) release() {
	headroom.Unmap(v.whole)
	v.quota.release(len(v.whole))
}

// Revoked reports whether the owner has closed the region.
func (v *View) Revoked() bool { return v.header.closed.Load() != 0 }

// Wiped reports whether the owner may have zeroed Data, which it does some time after it has closed the region.
func (v *View) Wiped() bool { return v.header.wiped.Load() != 0 }
