package host

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

// share returns a region of the listener's node, and the dialler's Remote for it. The stripes are connected.
func (s *striped) share(size int) (*weft.Region, *weft.Remote) {
	s.Helper()
	awaitStripes(s.Rig, s.dialled, s.accepted)
	region := s.Region(s.owner, true, size, rig.AllRights)
	return region, s.Attach(s.dialled, region.Key())
}

// holdStripes has the relay stop at the next large piece on each stripe. The channel is closed when one has stopped.
func (s *striped) holdStripes() (stopped <-chan struct{}, release func()) {
	held, released := make(chan struct{}), make(chan struct{})
	noteHeld := sync.OnceFunc(func() { close(held) })
	s.meddle(func(connection int, piece []byte) bool {
		if connection > 0 && len(piece) > 1000 {
			noteHeld()
			<-released
		}
		return true
	})
	release = sync.OnceFunc(func() { close(released) })
	s.Cleanup(release)
	return held, release
}

func TestPutAndGetGoInStripesAndKeepTheirOrder(t *testing.T) {
	rig.OnPaths(t, tcpPaths, func(r *rig.Rig) {
		const size = wire.MaxRound + 4097
		s := newStriped(r, 0)
		region, remote := s.share(8 + size)
		before, want, got := s.dialled.Stats().Stripes, rig.Payload(1, size), make([]byte, size)

		var put weft.Request
		r.OK(remote.StartPutSignal(&put, 8, weft.Bytes(want), weft.Signal{Value: 1}))
		r.OK(<-r.Await(region, 0, weft.Condition{Is: weft.NotEqual}))
		r.Same("the region at the signal", region.Bytes()[8:], want)
		r.Wait(&put)
		r.OK(remote.Get(r.Ctx, 8, weft.Bytes(got)))
		r.Same("the get", got, want)
		if after := s.dialled.Stats().Stripes; after.Transfers != before.Transfers+2 {
			r.Fatalf("the counts went from %+v to %+v", before, after)
		}

		r.OK(remote.Get(r.Ctx, 8, weft.Vector(got[100:], got[:100])))
		r.Same("the get into a Vector", got[100:], want[:size-100])
		if after := s.dialled.Stats().Stripes; after.Fallbacks != before.Fallbacks+1 {
			r.Fatalf("after a Vector the counts are %+v", after)
		}
	})
}

func TestPutAndGetSurviveAStripeThatBreaks(t *testing.T) {
	for _, get := range []bool{false, true} {
		s := newStriped(rig.New(t, "tcp"), 0)
		region, remote := s.share(rig.Large)
		var passed atomic.Int64
		s.meddle(func(connection int, piece []byte) bool {
			return connection == 0 || passed.Add(int64(len(piece))) < rig.Large/2
		})
		local, access := make([]byte, rig.Large), remote.Put
		source := local
		if get {
			source, access = region.Bytes(), remote.Get
		}
		copy(source, rig.Payload(1, rig.Large))
		s.OK(access(s.Ctx, 0, weft.Bytes(local)))
		s.OK(s.dialled.Flush(s.Ctx))
		s.Same("the region", region.Bytes(), rig.Payload(1, rig.Large))
		s.Same("the buffer", local, rig.Payload(1, rig.Large))
		if passed.Load() < rig.Large/2 {
			t.Fatal("no stripe was cut")
		}
	}
}

// Guarantees 2 and 3.
func TestCancelledPutLandsNothingFromItsStripesAfterAFence(t *testing.T) {
	s := newStriped(rig.New(t, "tcp"), 0)
	region, remote := s.share(rig.Large)
	stopped, release := s.holdStripes()
	ctx, cancel := context.WithCancel(s.Ctx)
	put := rig.Async(func() error { return remote.Put(ctx, 0, weft.Bytes(bytes.Repeat([]byte{1}, rig.Large))) })
	<-stopped
	cancel()
	s.Is(<-put, weft.ErrMayHaveTakenEffect)
	s.OK(s.dialled.Fence(s.Ctx))
	clear(region.Bytes())
	release()
	awaitStripes(s.Rig, s.dialled, s.accepted) // Its bytes follow those that were held.
	if slices.Max(region.Bytes()) != 0 {
		t.Fatal("bytes landed after the fence")
	}
}

func TestRegionThatClosesIsFreeOfItsStripes(t *testing.T) {
	s := newStriped(rig.New(t, "tcp"), 0)
	awaitStripes(s.Rig, s.dialled, s.accepted)
	memory := make([]byte, rig.Large)
	region, err := s.owner.Register(weft.Bytes(memory), weft.CanWrite)
	s.OK(err)
	remote := s.Attach(s.dialled, region.Key())
	stopped, release := s.holdStripes()
	put := rig.Async(func() error { return remote.Put(s.Ctx, 0, weft.Bytes(bytes.Repeat([]byte{1}, rig.Large))) })
	<-stopped
	s.OK(region.Close())
	clear(memory)
	s.Is(<-put, weft.ErrKeyRefused)
	release()
	awaitStripes(s.Rig, s.dialled, s.accepted)
	if slices.Max(memory) != 0 {
		t.Fatal("bytes landed after the region had closed")
	}
}
