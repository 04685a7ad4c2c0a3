package shm

import (
	"crypto/rand"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// A doorbell lets one node ask which of its links to one other node have work. Each direction is one cache line:
// a word that says whether the node sleeps, and a bit for each link. A side that finds its peer's link armed
// rings: it sets the link's bit, and sends a wake-up byte only if the whole node sleeps. So a node that is busy
// pays no system call, and one that sleeps pays one for a whole batch.
//
// No third node can reach a doorbell, so a peer that scribbles on it or stops halfway harms only its own links.
// A doorbell lies in the segment of the first link that uses it, which stays mapped until the last has closed.
const (
	bellWords = mem.LineSize/8 - 1
	bellLinks = 64 * bellWords

	// Ready stops after about this many links, so that what their service touches first is still in the
	// caches when their goroutines run.
	readyBatch = 48

	// bellOffset is where a segment's doorbell lies, after the words of the rings.
	bellOffset = 8 * mem.LineSize
)

// id names a port or a doorbell. It is random.
type id [16]byte

// bell is one direction of a doorbell.
type bell struct {
	asleep *atomic.Uint64
	rung   [bellWords]*atomic.Uint64
}

// bellOf returns the bell on which side i is rung.
func bellOf(segment []byte, i int) (b bell) {
	line := segment[bellOffset+2*i*mem.LineSize:]
	b.asleep = mem.Word(line)
	for word := range b.rung {
		b.rung[word] = mem.Word(line[8+8*word:])
	}
	return b
}

// ring sets a link's bit, and reports whether the caller must wake the node. A node that arms stores
// asleep and then loads the bits, so one of the two always sees the other.
func (b *bell) ring(bit int) (wake bool) {
	word, mask := b.rung[bit/64], uint64(1)<<(bit%64)
	if word.Load()&mask != 0 {
		return false
	}
	word.Or(mask)
	return b.asleep.Load() != 0 && b.asleep.Swap(0) != 0
}

// doorbell is this side's view of one. The port's lock guards all but the bells.
type doorbell struct {
	mine, theirs bell
	segment      []byte

	id    id
	table map[id]*doorbell // This is the table of the port that lists it, under key.
	key   id

	links   []*link // These are indexed by bit, and nil where a bit is free.
	ids     []int32 // The port reports the links by these. One that has yet to join has -1.
	scanned int     // Ready goes on with this word.
	users   int
	nextBit int
	awake   bool // It is in port.awake.
	rang    bool // It has reported a link since the last ArmQuiet.
}

// port is the doorbells of one node. It implements transport.Port.
type port struct {
	id id

	mu       sync.Mutex
	dialled  map[id]*doorbell // These take further links to the listeners' ports with these ids.
	accepted map[id]*doorbell // These are listed by their own ids.
	awake    []*doorbell      // These are not armed.
	scanned  int              // Ready goes on with this one of them.
	anyAwake atomic.Bool
	woke     func()
}

func newPort() *port {
	return &port{id: randomID(), dialled: map[id]*doorbell{}, accepted: map[id]*doorbell{}}
}

// host makes the doorbell in l's own segment, and gives l its first bit. Later links find it in table, under key.
func (p *port) host(l *link, name id, table map[id]*doorbell, key id) {
	b := &doorbell{
		mine: bellOf(l.segment, l.side), theirs: bellOf(l.segment, 1-l.side), segment: l.segment,
		id: name, table: table, key: key,
	}
	b.mine.asleep.Store(1)
	p.mu.Lock()
	defer p.mu.Unlock()
	table[key], l.hosts = b, true
	b.give(l, 0)
}

// reserve gives a dialler's link a bit of the doorbell that it has with that listener, if there is one to give.
// The bits are taken in rotation, since the listener may not yet have closed a bit's last link.
func (p *port) reserve(l *link, listener id) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.dialled[listener]
	if b == nil || b.users == bellLinks {
		return false
	}
	for !b.isFree(b.nextBit) {
		b.nextBit = (b.nextBit + 1) % bellLinks
	}
	b.give(l, b.nextBit)
	return true
}

// admit gives a listener's link the bit that the dialler has reserved, unless the doorbell has gone
// or the bit is taken.
func (p *port) admit(l *link, name id, bit int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.accepted[name]
	if b == nil || bit >= bellLinks || !b.isFree(bit) {
		return false
	}
	b.give(l, bit)
	return true
}

func (b *doorbell) isFree(bit int) bool { return bit >= len(b.links) || b.links[bit] == nil }

func (b *doorbell) give(l *link, bit int) {
	for bit >= len(b.links) {
		b.links, b.ids = append(b.links, nil), append(b.ids, -1)
	}
	b.links[bit], b.ids[bit], b.nextBit = l, -1, (bit+1)%bellLinks
	b.users++
	l.doorbell, l.bit = b, bit
}

// leave takes l's bit back. It returns the doorbell if other links still use it, and else frees it.
func (p *port) leave(l *link) (shared *doorbell) {
	b := l.doorbell
	p.mu.Lock()
	b.links[l.bit] = nil
	b.users--
	last := b.users == 0
	if last {
		if b.table[b.key] == b {
			delete(b.table, b.key)
		}
		p.setAwake(slices.DeleteFunc(p.awake, func(other *doorbell) bool { return other == b }))
	} else if l.hosts {
		sys.FreePages(l.in.area) // The peer frees the other area when it has no more use for it.
	}
	p.mu.Unlock()
	if !last {
		return b
	}
	headroom.Unmap(b.segment)
	return nil
}

// wake has b scanned. It follows anything that may have consumed a wake-up byte, since one byte stands
// for all of b's links.
func (p *port) wake(b *doorbell) {
	p.mu.Lock()
	wakes := !b.awake && b.users > 0
	if wakes {
		b.awake, b.rang = true, true
		b.mine.asleep.Store(0)
		p.setAwake(append(p.awake, b))
	}
	woke := p.woke
	p.mu.Unlock()
	if wakes && woke != nil {
		woke()
	}
}

// wakePeer sends a wake-up byte on every link of b, since the link that was to carry it has failed.
func (p *port) wakePeer(b *doorbell) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range b.links {
		if l != nil {
			_, _ = sys.Send(l.socket, wakeByte, nil) // If all have failed, the peer has no link left to wake.
		}
	}
}

func (p *port) setAwake(awake []*doorbell) {
	p.awake = awake
	p.anyAwake.Store(len(awake) > 0)
}

func (p *port) Awake() bool { return p.anyAwake.Load() }

func (p *port) Ready(ids []int) []int {
	if !p.anyAwake.Load() {
		return ids
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// The scan goes on from where the last one stopped, so that no link waits for more than one round.
	first := len(ids)
	for range len(p.awake) + 1 {
		if p.scanned >= len(p.awake) {
			p.scanned = 0
		}
		if len(p.awake) == 0 {
			break
		}
		b := p.awake[p.scanned]
		for words := b.words(); b.scanned < len(words); b.scanned++ {
			if len(ids)-first >= readyBatch {
				return ids
			}
			ids = b.take(ids, b.scanned)
		}
		b.scanned = 0
		p.scanned++
	}
	return ids
}

// take clears the bits that are set in word i, and appends the ids of their links.
func (b *doorbell) take(ids []int, i int) []int {
	word := b.mine.rung[i]
	if word.Load() == 0 {
		return ids
	}
	b.rang = true
	for set := word.Swap(0); set != 0; set &= set - 1 {
		if bit := 64*i + bits.TrailingZeros64(set); !b.isFree(bit) && b.ids[bit] >= 0 {
			ids = append(ids, int(b.ids[bit]))
		}
	}
	return ids
}

// words returns the words of this side's bell that have bits in use.
func (b *doorbell) words() []*atomic.Uint64 { return b.mine.rung[:(len(b.links)+63)/64] }

// arm has the peer send a wake-up byte when it next rings. It reports false if the peer has rung already.
func (b *doorbell) arm() bool {
	b.mine.asleep.Store(1)
	sys.RaceFence()
	for _, word := range b.words() {
		if word.Load() != 0 {
			b.mine.asleep.Store(0)
			return false
		}
	}
	b.awake = false
	return true
}

func (p *port) ArmAll() bool {
	if !p.anyAwake.Load() {
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setAwake(slices.DeleteFunc(p.awake, (*doorbell).arm))
	return len(p.awake) == 0
}

func (p *port) ArmQuiet() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setAwake(slices.DeleteFunc(p.awake, func(b *doorbell) bool {
		quiet := !b.rang
		b.rang = false
		return quiet && b.arm()
	}))
}

func randomID() (random id) {
	_, _ = rand.Read(random[:]) // It never fails.
	return random
}
