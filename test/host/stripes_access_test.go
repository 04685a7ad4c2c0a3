package host

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

// stripedPut is the size of a put that goes in stripes, whatever the round trip.
const stripedPut = 32 << 20

// share returns a region of the listener's node, and the dialler's Remote for it. The stripes are connected.
func (s *striped) share(size int) (*weft.Region, *weft.Remote) {
	s.Helper()
	awaitStripes(s.Rig, s.dialled, s.accepted)
	region := s.Region(s.owner, true, size, rig.AllRights)
	return region, s.Attach(s.dialled, region.Key())
}

// holdStripes has the relay stop at the next large piece on each stripe, and says when one has stopped.
func (s *striped) holdStripes() (stopped *atomic.Bool, release func()) {
	stopped, released := new(atomic.Bool), make(chan struct{})
	s.meddle(func(connection int, piece []byte) bool {
		if connection > 0 && len(piece) > 1000 {
			stopped.Store(true)
			<-released
		}
		return true
	})
	release = sync.OnceFunc(func() { close(released) })
	s.Cleanup(release)
	return stopped, release
}

func TestPutAndGetGoInStripesAndKeepTheirOrder(t *testing.T) {
	const size = wire.MaxRound + 4097
	want, got := rig.Payload(1, size), make([]byte, size)
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 0)
		region, remote := s.share(8 + size)
		before := s.dialled.Stats().Stripes

		var put weft.Request
		s.OK(remote.StartPutSignal(&put, 8, weft.Bytes(want), weft.Signal{Value: 1}))
		s.OK(<-s.Await(region, 0, weft.Condition{Is: weft.NotEqual}))
		s.Same("the region at the signal", region.Bytes()[8:], want)
		s.Wait(&put)
		s.OK(remote.Get(s.Ctx, 8, weft.Bytes(got)))
		s.Same("the get", got, want)
		s.OK(remote.Get(s.Ctx, 8, weft.Vector(got[100:], got[:100])))
		s.Same("the get into a Vector", got[100:], want[:size-100])

		after := s.dialled.Stats().Stripes
		if after.Transfers != before.Transfers+2 || after.Fallbacks != before.Fallbacks+1 {
			return fmt.Errorf("the counts went from %+v to %+v", before, after)
		}
		return nil
	})
}

func TestPutAndGetSurviveAStripeThatBreaks(t *testing.T) {
	for _, get := range []bool{false, true} {
		s := newStriped(rig.New(t, "tcp"), 0)
		region, remote := s.share(stripedPut)
		var passed atomic.Int64
		s.meddle(func(connection int, piece []byte) bool {
			return connection == 0 || passed.Add(int64(len(piece))) < rig.Large
		})
		local, access := make([]byte, stripedPut), remote.Put
		source := local
		if get {
			source, access = region.Bytes(), remote.Get
		}
		copy(source, rig.Payload(1, stripedPut))
		s.OK(access(s.Ctx, 0, weft.Bytes(local)))
		s.OK(s.dialled.Flush(s.Ctx))
		s.Same("the region", region.Bytes(), rig.Payload(1, stripedPut))
		s.Same("the buffer", local, rig.Payload(1, stripedPut))
		if counts := s.dialled.Stats().Stripes; counts.Fallbacks+s.accepted.Stats().Stripes.Fallbacks == 0 {
			t.Fatalf("nothing fell back: %+v", counts)
		}
	}
}

// interruptPut holds a put's stripes midway, and has interrupt end it with an error that matches want. Nothing may
// land in memory from then on. It returns an error if the put got through, as it does when the machine stalls
// for so long that the stripes are given up.
func (s *striped) interruptPut(remote *weft.Remote, memory []byte, want error, interrupt func(*weft.Request)) error {
	s.Helper()
	stopped, release := s.holdStripes()
	var put weft.Request
	s.OK(remote.StartPut(&put, 0, weft.Bytes(bytes.Repeat([]byte{1}, stripedPut))))
	s.Eventually("the put reaches the relay", func() bool { return stopped.Load() || put.Done() })
	interrupt(&put)
	clear(memory)
	_, err := put.Wait(s.Ctx)
	release()
	if err == nil {
		return errors.New("the put was not held")
	}
	s.Is(err, want)
	awaitStripes(s.Rig, s.dialled, s.accepted) // Its bytes follow those that were held.
	if slices.Max(memory) != 0 {
		s.Fatal("bytes landed late")
	}
	return nil
}

// Guarantees 2 and 3.
func TestCancelledPutLandsNothingFromItsStripesAfterAFlush(t *testing.T) {
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 0)
		region, remote := s.share(stripedPut)
		return s.interruptPut(remote, region.Bytes(), weft.ErrMayHaveTakenEffect, func(put *weft.Request) {
			put.Cancel()
			s.OK(s.dialled.Flush(s.Ctx))
		})
	})
}

func TestRegionThatClosesIsFreeOfItsStripes(t *testing.T) {
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 0)
		awaitStripes(s.Rig, s.dialled, s.accepted)
		memory := make([]byte, stripedPut)
		region, err := s.owner.Register(weft.Bytes(memory), weft.CanWrite)
		s.OK(err)
		return s.interruptPut(s.Attach(s.dialled, region.Key()), memory, weft.ErrKeyRefused, func(*weft.Request) {
			s.OK(region.Close())
		})
	})
}
