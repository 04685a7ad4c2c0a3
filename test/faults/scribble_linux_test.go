package faults

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// The layout of a segment, as package shm has it, and of a region's file.
const (
	slotsAt     = 64 << 10
	slotCount   = 2 * 512
	areasAt     = slotsAt + slotCount*mem.LineSize
	areaSize    = 4 << 20
	segmentSize = areasAt + 2*areaSize

	// Each side's doorbell is one cache line. The first is the listener's, and its second word has the first link's bit.
	doorbellsAt = 8 * mem.LineSize

	boardSize = 32
)

// sharedFile is a file that Weft has mapped, opened and mapped once more.
type sharedFile struct {
	*os.File
	memory []byte
}

// openShared opens the files of this process's mappings, but for those that are listed.
func openShared(except []string) (segment sharedFile, regions []sharedFile) {
	for _, line := range mappings() {
		if !strings.Contains(line, "memfd:weft") || slices.Contains(except, line) {
			continue
		}
		var from, to int
		_, _ = fmt.Sscanf(line, "%x-%x", &from, &to) // the kernel wrote it
		file, err := os.OpenFile(fmt.Sprintf("/proc/self/map_files/%x-%x", from, to), os.O_RDWR, 0)
		if err != nil {
			panic(err)
		}
		memory, err := unix.Mmap(int(file.Fd()), 0, to-from, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			panic(err)
		}
		if f := (sharedFile{file, memory}); len(memory) == segmentSize && segment.File == nil {
			segment = f
		} else {
			regions = append(regions, f)
		}
	}
	if segment.File == nil {
		panic("no mapping has the size of a segment")
	}
	return segment, regions
}

func (f sharedFile) close() error { return errors.Join(unix.Munmap(f.memory), f.Close()) }

// scribble writes a word at a random place in p: often a small one, since that is likelier to be believed.
func scribble(rng *rand.Rand, p []byte) {
	binary.LittleEndian.PutUint64(p[8*rng.IntN(len(p)/8):], rng.Uint64()>>rng.IntN(65))
}

func slot(segment sharedFile, i int) []byte {
	return segment.memory[slotsAt+i*mem.LineSize:][:mem.LineSize]
}

// corruptions are the ways in which a peer spoils what it shares, by name.
var corruptions = map[string]func(rng *rand.Rand, segment, region sharedFile){
	"control words": func(rng *rand.Rand, segment, _ sharedFile) {
		scribble(rng, segment.memory[2*mem.LineSize*rng.IntN(4):][:8])
	},
	"doorbells": func(rng *rand.Rand, segment, _ sharedFile) {
		scribble(rng, segment.memory[doorbellsAt+2*mem.LineSize*rng.IntN(2):][:16])
	},
	"heads of slots": func(rng *rand.Rand, segment, _ sharedFile) {
		scribble(rng, slot(segment, rng.IntN(slotCount))[:8])
	},
	"kinds and lengths of frames": func(rng *rand.Rand, segment, _ sharedFile) {
		slot(segment, rng.IntN(slotCount))[rng.IntN(3)] = byte(rng.IntN(int(wire.LastKind)))
	},
	"bodies of slots": func(rng *rand.Rand, segment, _ sharedFile) {
		scribble(rng, slot(segment, rng.IntN(slotCount))[8:])
	},
	"areas": func(rng *rand.Rand, segment, _ sharedFile) {
		area := segment.memory[areasAt+rng.IntN(2)*areaSize:][:areaSize]
		copy(area[rng.IntN(areaSize>>rng.IntN(3)):], noise()[rng.IntN(1000):][:512])
	},
	"boards": func(rng *rand.Rand, _, region sharedFile) {
		scribble(rng, region.memory[:boardSize])
		if rng.IntN(2) == 0 {
			clear(region.memory[:boardSize])
		}
	},
	"sizes and pages of files": func(rng *rand.Rand, segment, region sharedFile) {
		f := []sharedFile{segment, region}[rng.IntN(2)]
		if size := rng.IntN(len(f.memory) / 2); f.Truncate(int64(size)) == nil || f.Truncate(int64(2*len(f.memory))) == nil {
			panic("a shared file could be resized")
		}
		at := rng.Int64N(int64(len(f.memory)))
		if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, at, 4096); err != nil {
			panic(err)
		}
	},
}

const saidScribbled = "scribbled"

// corrupt is the second process's part. It leaves the files open, and starts gently,
// so that traffic meets many corruptions before one ends it.
func corrupt(corruption string, seed uint64) {
	segment, regions := openShared(nil)
	rng := rand.New(rand.NewPCG(seed, 0))
	for round := range 100 {
		for range 1 + round*round/8 {
			corruptions[corruption](rng, segment, regions[rng.IntN(len(regions))])
		}
		shortSleep(200 * time.Microsecond)
	}
	fmt.Println(saidScribbled)
}

// Guarantee 10. The scribbler has a real node, in full traffic, which is held to
// the same promise: neither process may crash.
func TestScribblerInTrafficHarmsNothingElse(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		for _, corruption := range slices.Sorted(maps.Keys(corruptions)) {
			for _, listens := range s.roles() {
				mode := trafficMode{Corrupted: true}
				p := s.connect(s.paths[0], script{trafficMode: mode, Listens: listens, Corruption: corruption})
				s.advance(p)
				p.child.Cue()
				s.advance()
				p.expect(saidScribbled)
				p.child.Stop()
				s.rest()
				errs, _ := p.outcome()
				s.Logf("%s: %v", corruption, errs[:min(len(errs), 1)])
				p.kill()
				s.await("every operation on the scribbler has ended", p.done)
				p.refusesAll(closeErrors...) // a corruption may forge a close
				p.release()
			}
		}
	})
}

// offendInMemory returns an offender over shared memory, and its segment.
func (s *survivor) offendInMemory() (*offender, sharedFile) {
	s.Helper()
	before := mappings()
	o := s.offend(s.paths[0])
	o.served()
	segment, others := openShared(before)
	for _, f := range others {
		s.ok(f.close())
	}
	return o, segment
}

// Guarantee 10.
func TestScribbleThatBreaksARuleIsNamed(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		for _, head := range []func(next uint32) uint64{
			func(next uint32) uint64 { return wire.Word(wire.Eager, next+1, 8) },
			func(next uint32) uint64 { return wire.Word(wire.Eager, next, wire.MaxEager+1) },
			func(next uint32) uint64 { return wire.Word(wire.Data, next, wire.MaxPayload) },
			func(next uint32) uint64 { return wire.Word(0, next, 0) },
		} {
			o, segment := s.offendInMemory()
			mem.Word(slot(segment, slotCount/2+int(o.next))).Store(head(o.next))
			mem.Word(segment.memory[doorbellsAt+8:]).Store(1)
			o.write([]byte{0})
			o.lost("the shared ring is corrupt")
			s.ok(segment.close())
		}

		// A put's offset changes while the node reads it. One that was checked as
		// the first value and used as the second would land on the guard.
		for range rounds(20) {
			o, segment := s.offendInMemory()
			inside, outside := uint64(targetSize-8), uint64(targetSize)
			for sent := 0; o.queue(frame{wire.Put, writableHandle, inside, noise()[:8]}); sent++ {
				offset := mem.Word(slot(segment, slotCount/2+int(o.next-1)%(slotCount/2))[16:])
				offset.Store(outside)
				if sent < 1000 {
					offset.Store(inside)
				}
				if sent == floodFrames {
					s.Fatal("the node never saw an offset that had changed")
				}
			}
			s.is(o.awaitEnd(), weft.ErrPeerLost, "outside its region")
			s.ok(segment.close())
		}
	})
}
