package gpu

import (
	"context"
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Stream is a CUDA stream whose progress the host can see, and which can be made
// to wait for the host. Mark and Park are called one at a time.
type Stream struct {
	Handle libcuda.Stream

	device *Device
	owned  bool // Weft created the stream, and Close destroys it.
	*markWords

	mayPark bool // AllowParking has been called.

	// device.parking.mu guards these.
	parkedOn uint64 // The stream waits for the release of this mark.
	onStall  func()
	stalled  bool // The watchdog has called onStall.
}

// NewStream creates a CUDA stream.
func (d *Device) NewStream() (*Stream, error) {
	s := &Stream{device: d, owned: true}
	if err := d.doWatched(func() (err error) { s.Handle, err = libcuda.NewStream(); return err }); err != nil {
		return nil, err
	}
	if err := s.open(); err != nil {
		return nil, errors.Join(err, d.Do(s.Handle.Destroy))
	}
	return s, nil
}

// WrapStream returns a Stream for a CUDA stream that the caller owns.
func (d *Device) WrapStream(handle uintptr) (*Stream, error) {
	s := &Stream{device: d, Handle: libcuda.Stream(handle)}
	if s.Handle == libcuda.PerThread {
		return nil, errors.New("the per-thread default stream is another on each thread, and goroutines change threads")
	}
	err := d.Do(func() error {
		c, err := s.Handle.Context()
		if err == nil && c != d.context {
			err = errors.New("it is not of this GPU's primary context")
		}
		return err
	})
	if err == nil {
		err = s.open()
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Stream) open() (err error) {
	s.markWords, err = s.device.newMarkWords()
	if err == nil {
		p := s.device.parking
		p.mu.Lock()
		defer p.mu.Unlock()
		s.device.streams++
	}
	return err
}

// Close frees a stream that is not parked, and does not wait for its work.
func (s *Stream) Close() (err error) {
	d := s.device
	if s.owned {
		err = d.Do(s.Handle.Destroy)
	}
	d.freeMarkWords(s.markWords)
	if s.mayPark {
		d.lanes.parkers.Add(-1)
	}
	d.parking.mu.Lock()
	defer d.parking.mu.Unlock()
	d.streams--
	d.parking.broadcast()
	return err
}

var errCapturing = errors.New("the stream is being captured in a graph, whose launches Weft would not hear of")

// Mark enqueues the moves and then the write of a new mark, which it returns. So the stream reaches the mark
// when its work so far and the moves are done.
func (s *Stream) Mark(moves []mem.Move) (mark uint64, err error) {
	err = s.device.Enqueue(func() error {
		if !s.owned {
			if capturing, err := s.Handle.Capturing(); err != nil {
				return err
			} else if capturing {
				return errCapturing
			}
		}
		var err error
		for i := 0; i < len(moves) && err == nil; i++ {
			err = s.Handle.Copy(moves[i].Dst, moves[i].Src, moves[i].Len)
		}
		// The mark is needed even after a failure, to tell when the other moves are over.
		if err := s.Handle.Write(s.address, s.issued.Load()+1); err != nil {
			return err
		}
		mark = s.issued.Add(1)
		return err
	})
	return mark, err
}

// FreeChunk gives a chunk back once the stream has reached a mark.
func (s *Stream) FreeChunk(c mem.Chunk, mark uint64) {
	p := &s.device.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pendingChunks = append(p.pendingChunks, pendingChunk{c, s.reached, mark})
}

// Await returns when the stream has reached a mark, or the GPU has failed.
func (s *Stream) Await(ctx context.Context, mark uint64) error {
	defer sys.RaceSync()
	return s.device.await(ctx, s.reached, mark)
}

// Park makes the stream's later work wait for the Release of mark, which is its latest. If the stream may not
// park now, Park returns a channel that is closed when it is worth trying again. If the watchdog must release
// the stream early to end a deadlock, it calls onStall one check beforehand.
func (s *Stream) Park(mark uint64, onStall func()) (retry <-chan struct{}, err error) {
	d := s.device
	p := d.parking
	p.mu.Lock()
	needed := s.released.Load() < mark
	if needed && d.tryPark(s) {
		s.parkedOn, s.onStall, s.stalled = mark, onStall, false
	} else if needed {
		retry = p.changeSignal()
	}
	p.mu.Unlock()
	if !needed || retry != nil {
		return retry, nil
	}
	return nil, d.Enqueue(func() error { return s.Handle.WaitAtLeast(s.address+mem.LineSize, mark) })
}

// Parked reports whether the stream's later work waits for a Release.
func (s *Stream) Parked() bool {
	p := s.device.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	_, parked := s.device.parked[s]
	return parked
}

// Release lets the stream go on past a mark, and past all before it.
func (s *Stream) Release(mark uint64) {
	sys.RaceSync()
	p := s.device.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	if mark > s.released.Load() {
		s.released.Store(mark)
	}
	if _, parked := s.device.parked[s]; parked && mark >= s.parkedOn {
		p.unpark(s)
	}
}
