package proto

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
)

// progressWithoutGPU lets both sides work while no GPU does.
func (r *gpuRun) progressWithoutGPU() {
	for range 50 {
		r.conns[0].Progress()
		r.conns[1].Progress()
	}
}

func TestCloseOfARegionWaitsForNoWriteToAnother(t *testing.T) {
	r := newGPURun(t, 1)
	word, _, remote := r.wordOnGPU()
	var add Op
	a := &Access{Word: remote, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
	r.ok(r.conns[0].Access(&add, FetchAtomic, a, mem.Buffer{}))
	r.progressWithoutGPU()
	if !r.conns[1].gpu.paused {
		t.Fatal("the operation has not begun")
	}
	r.words.Close()
	r.region.Close()
	if word.bytes[0] != 0 {
		t.Fatal("the close has waited for the GPU")
	}
	r.settle()
	if !add.Done() || add.Err != nil || word.bytes[0] != 1 {
		t.Fatalf("the word is %v, and the error is %v", word.bytes, add.Err)
	}
}

func TestPutThatEndsDuringAnotherRegionsPauseWakesItsWatches(t *testing.T) {
	r := newGPURun(t, 1)
	c := r.conns[1]
	var watch Op
	r.ok(c.engine.Watch(&watch, &r.words, Condition{Size: 8, Is: Equal, Value: 1}, nil))
	r.words.Data[0] = 1
	c.target.landingIn, c.gpu.paused = r.words.firstGrant(), true
	c.target.endLanding()
	if !watch.Done() {
		t.Fatal("the watch sleeps on")
	}
}

// markless is a GPU that performs atomic operations, and fails to write the marks after them.
type markless struct{ *fakeGPU }

type marklessQueue struct{ *fakeQueue }

var errNoMark = errors.New("the mark cannot be written")

func (g markless) NewQueue() (mem.Queue, error) {
	return marklessQueue{&fakeQueue{gpu: g.fakeGPU}}, nil
}

func (q marklessQueue) Mark() uint64 {
	q.marked++
	return q.marked
}

func (marklessQueue) Wait(uint64) {}

func (q marklessQueue) Reached() (uint64, error) {
	if q.marked > 0 {
		return 0, errNoMark
	}
	return 0, nil
}

func (q marklessQueue) Atomic(word uintptr, a mem.Atomic, _ uintptr) error {
	a.Apply(q.gpu.find(word).bytes)
	return nil
}

func TestOwnersAtomicThatAGPUFailsSaysWhetherItMayHaveTakenEffect(t *testing.T) {
	for _, begins := range []bool{true, false} {
		word, region, _ := newGPURun(t, 1).wordOnGPU()
		word.Device = markless{word.Device.(*fakeGPU)}
		word.Freed.Store(!begins)
		_, err := region.ApplyOnDevice(0, mem.Atomic{Op: mem.Add, Size: 8, Value: 1}, staging.Apply)
		if err == nil || errors.Is(err, ErrMayHaveTakenEffect) != begins || (word.bytes[0] == 1) != begins {
			t.Errorf("the word is %v, and the error is %v", word.bytes, err)
		}
	}
}

func TestFetchThatAGPUFailsSaysWhetherItMayHaveTakenEffect(t *testing.T) {
	for _, begins := range []bool{true, false} {
		r := newGPURun(t, 1)
		word, _, remote := r.wordOnGPU()
		word.Device = markless{word.Device.(*fakeGPU)}
		word.Freed.Store(!begins)
		var fetch Op
		a := &Access{Word: remote, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
		r.ok(r.conns[0].Access(&fetch, FetchAtomic, a, mem.Buffer{}))
		r.settle()
		applied, inDoubt := word.bytes[0] == 1, errors.Is(fetch.Err, ErrMayHaveTakenEffect)
		if applied != begins || inDoubt != begins || !errors.Is(fetch.Err, ErrKeyRefused) {
			t.Errorf("the word is %v, and the error is %v", word.bytes, fetch.Err)
		}
	}
}

func TestWordOnAGPUPassesNoBytesThatWereStagedBeforeIt(t *testing.T) {
	r := newGPURun(t, 1)
	mover := r.conns[1].gpu.useMover()
	put, store := mover.Begin(r.target.buffer()), mover.Begin(r.target.Slice(0, 8))
	put.Filled(copy(put.Room(0, 16), bytes.Repeat([]byte{1}, 16)))
	store.Apply(mem.Atomic{Op: mem.Swap, Size: 8, Value: 2}, false)
	put.Wait()
	store.Wait()
	if got := mem.Load(r.target.bytes[:8]); got != 2 {
		t.Fatalf("the word is %#x", got)
	}
}

// A short put is posted at once, so it can pass a Withdraw frame that has found no room.
func TestCancelledPutNeverOverwritesAWordAfterAFence(t *testing.T) {
	r := newGPURun(t, 1)
	c, link := r.conns[0], r.conns[0].Link.(*sim.Link)
	link.Room = 2
	var put, fence Op
	r.ok(c.Access(&put, Put, &Access{Remote: r.remote}, mem.Bytes(bytes.Repeat([]byte{1}, slotRoom))))
	c.engine.cancel(&put, context.Canceled)
	r.ok(c.Fence(&fence))
	for range 50 {
		r.conns[1].Progress()
	}
	link.Room = 8
	if !fence.Done() || !r.remote.TryPut(0, mem.Bytes([]byte{2, 7: 0})) || !r.remote.TryPut(8, mem.Bytes([]byte{3})) {
		t.Fatal("the puts have not followed the fence at once")
	}
	r.settle()
	if got := mem.Load(r.target.bytes[:8]); got != 2 {
		t.Fatalf("the word is %#x", got)
	}
}
