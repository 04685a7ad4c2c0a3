package gpu

import (
	"slices"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// signals are a stream's two pinned words. Both only rise, also from one stream
// to the next that uses them, so a wait that was released stays so.
type signals struct {
	reached, released *atomic.Uint64 // the GPU writes the first, and waits on the second
	address           uintptr        // of the first; the second is a line on
	issued            atomic.Uint64  // the last number that the stream is to write
}

func (d *Device) newSignals() (*signals, error) {
	p := &d.pool
	p.mu.Lock()
	p.retired = slices.DeleteFunc(p.retired, func(s *signals) bool {
		done := s.reached.Load() == s.issued.Load()
		if done {
			p.signals = append(p.signals, s)
		}
		return done
	})
	s, ok := pop(&p.signals)
	p.mu.Unlock()
	if ok {
		return s, nil
	}
	const size, each = 64 << 10, 2 * mem.LineSize
	err := d.serve(func() error {
		host, address, err := libcuda.AllocPinned(size)
		if err != nil {
			return err
		}
		clear(host)
		p.mu.Lock()
		defer p.mu.Unlock()
		for at := 0; at < size; at += each {
			p.signals = append(p.signals, &signals{reached: mem.Word(host[at:]), released: mem.Word(host[at+mem.LineSize:]), address: address + uintptr(at)})
		}
		s, _ = pop(&p.signals)
		return nil
	})
	return s, err
}

func (d *Device) freeSignals(s *signals) {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	d.pool.retired = append(d.pool.retired, s)
}
