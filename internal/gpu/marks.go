package gpu

import (
	"slices"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// markWords are the two words of pinned memory through which a CUDA stream and the host follow each other's
// progress. Both only increase, even when another stream reuses them, so a wait that was released stays
// released.
type markWords struct {
	reached  *atomic.Uint64 // The GPU writes each mark here.
	released *atomic.Uint64 // The host writes marks here, and a parked stream waits for them.
	address  uintptr        // This is the GPU's address for reached. released is one cache line later.
	issued   atomic.Uint64  // This is the last mark that has been enqueued.
}

func (d *Device) newMarkWords() (*markWords, error) {
	p := &d.pool
	p.mu.Lock()
	p.retiredWords = slices.DeleteFunc(p.retiredWords, func(s *markWords) bool {
		done := s.reached.Load() == s.issued.Load()
		if done {
			p.freeWords = append(p.freeWords, s)
		}
		return done
	})
	s, ok := pop(&p.freeWords)
	p.mu.Unlock()
	if ok {
		return s, nil
	}
	const size, each = 64 << 10, 2 * mem.LineSize
	err := d.doWatched(func() error {
		host, address, err := libcuda.AllocPinned(size)
		if err != nil {
			return err
		}
		clear(host)
		p.mu.Lock()
		defer p.mu.Unlock()
		for at := 0; at < size; at += each {
			reached, released := mem.Word(host[at:]), mem.Word(host[at+mem.LineSize:])
			words := &markWords{reached: reached, released: released, address: address + uintptr(at)}
			p.freeWords = append(p.freeWords, words)
		}
		s, _ = pop(&p.freeWords)
		return nil
	})
	return s, err
}

func (d *Device) freeMarkWords(s *markWords) {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	d.pool.retiredWords = append(d.pool.retiredWords, s)
}
