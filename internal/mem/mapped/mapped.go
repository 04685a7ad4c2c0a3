// Package mapped is the memory of an allocated region, as its owner holds it
// and as a peer on the same host maps it.
//
// The memory opens with a board, on which the owner says whether the region has
// closed, and which bytes a goroutine sleeps on. A peer that can write the data
// can write there too, so the owner takes nothing from it but a hint of when to free pages.
package mapped

import (
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// boardSize is the largest page, so that the data starts on one.
const boardSize = 64 << 10

type board struct {
	closed *atomic.Uint64
	watch  *atomic.Uint64 // 0, or a number that is new each time a sleeper has looked
	lo, hi *atomic.Uint64 // the watched bytes

	wiped   *atomic.Uint64 // It is set just before the data is zeroed.
	writers *atomic.Uint64 // The number of writable views.
}

func boardOf(whole []byte) board {
	word := func(i int) *atomic.Uint64 { return mem.Word(whole[8*i:]) }
	return board{closed: word(0), watch: word(1), lo: word(2), hi: word(3), wiped: word(4), writers: word(5)}
}

// Memory is the owner's side. Its methods are called one at a time.
type Memory struct {
	Data []byte

	// File is what a peer maps, or -1.
	File int

	// The owner sets these.
	Unshared error // Why there is no File, if one was wanted.
	Offered  bool  // A peer has been given the File.
	Atomics  bool  // Peers may perform atomic operations on Data.

	whole   []byte
	board   board
	watches uint64
}

// Allocate returns size zeroed bytes that start on a page. With share set they
// have a File, for reading alone if readOnly is set.
func Allocate(size int, readOnly, share bool) (m *Memory, err error) {
	m = &Memory{File: -1}
	if share {
		err = headroom.DescriptorsFor(headroom.Optional, 1)
		if err != nil {
			return nil, err
		}
		m.File, m.whole, err = headroom.CreateShared(boardSize+size, readOnly)
	} else {
		m.whole, err = headroom.MapPrivate(boardSize + size)
	}
	if err != nil {
		return nil, err
	}
	m.Data, m.board = m.whole[boardSize:], boardOf(m.whole)
	return m, nil
}

// Watch asks peers to report their next write to the bytes from lo up to hi.
// The caller looks at those bytes afterwards. A writer looks at the board after
// its write, so one of the two always sees the other.
func (m *Memory) Watch(lo, hi int) {
	m.watches++
	m.board.lo.Store(uint64(lo))
	m.board.hi.Store(uint64(hi))
	m.board.watch.Store(m.watches)
}

// Unwatch undoes Watch.
func (m *Memory) Unwatch() { m.board.watch.Store(0) }

// Revoke tells the peers that the region has closed.
func (m *Memory) Revoke() { m.board.closed.Store(1) }

// maxLinger is how long a closed region's pages wait for a peer that has stopped or died to unmap them.
const maxLinger = time.Second

// Free zeroes the memory and gives it back, after Revoke, even if a peer still maps it.
//
// An atomic operation that began before Revoke must find its word as it was. So if peers may perform
// those, the work is left to a timer until they have unmapped, or maxLinger has passed.
func (m *Memory) Free() { m.freeWhenUnmapped(0) }

func (m *Memory) freeWhenUnmapped(waited time.Duration) {
	if m.Atomics && waited < maxLinger && m.board.writers.Load() != 0 {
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
	m.board.wiped.Store(1)
	freed := sys.FreePages(m.Data)
	if !freed && m.Offered {
		sys.ClearPages(m.File, m.whole, boardSize)
	}
}

// View is a peer's side. It is safe for concurrent use. Data and the board may
// be used only between Enter and Leave.
type View struct {
	Data []byte

	// Moved counts what is copied. Several views may be given one, before their first use.
	Moved *Moved

	users    atomic.Int64 // plus shut, once Close was called
	board    board
	reported atomic.Uint64 // the last watch that a write of this side has met
	unmapped atomic.Bool
	whole    []byte
	quota    *Quota
	writable bool
}

// Moved counts bytes. Each addition is also the barrier that a copy needs behind it. The
// put of one word needs none, and is not counted, since that would slow it by a quarter.
type Moved struct{ Put, Got atomic.Uint64 }

const shut = -1 << 62

// Open maps the File of a Memory with size bytes of Data, within the quota of the
// peer that passed it.
func Open(file, size int, writable bool, quota *Quota) (*View, error) {
	if err := quota.take(boardSize + size); err != nil {
		return nil, err
	}
	whole, err := headroom.MapShared(headroom.Optional, file, boardSize+size, writable)
	if err != nil {
		quota.give(boardSize + size)
		return nil, err
	}
	v := &View{Data: whole[boardSize:], Moved: new(Moved), board: boardOf(whole), whole: whole, quota: quota}
	if writable {
		v.writable = true
		v.board.writers.Add(1)
	}
	return v, nil
}

// Enter keeps the mapping in place until Leave, unless the view has closed.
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
	if users == shut {
		v.unmap()
	}
	return users >= 0
}

// Close unmaps the memory when its last user has left. It is called once.
func (v *View) Close() {
	if v.users.Add(shut) == shut {
		v.unmap()
	}
}

func (v *View) unmap() {
	if !v.unmapped.Swap(true) {
		if v.writable {
			v.board.writers.Add(^uint64(0))
		}
		headroom.Unmap(v.whole)
		v.quota.give(len(v.whole))
	}
}

// Revoked reports whether the owner has closed the region.
func (v *View) Revoked() bool { return v.board.closed.Load() != 0 }

// Wiped reports whether the owner may have zeroed Data, which it does some time after it has closed the region.
func (v *View) Wiped() bool { return v.board.wiped.Load() != 0 }

// Wakes reports whether the owner must be told of a write to the bytes from lo
// up to hi. It says so once for each Watch.
func (v *View) Wakes(lo, hi int) bool {
	watch := v.board.watch.Load()
	return watch != 0 && uint64(lo) < v.board.hi.Load() && uint64(hi) > v.board.lo.Load() && v.reported.Swap(watch) != watch
}
