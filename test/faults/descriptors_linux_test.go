package faults

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// These tests misuse the socket that wakes a sleeper and passes files.

// fileMark is the byte on which a file crosses.
const fileMark = 1

// pass sends descriptors on one byte.
func (o *offender) pass(mark byte, files ...int) {
	o.s.Helper()
	o.persist(func() bool {
		err := unix.Sendmsg(o.link.Fd(), []byte{mark}, unix.UnixRights(files...), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			o.s.Fatal(err)
		}
		return err == nil
	})
}

// memfd returns a file that takes no memory, whatever its size.
func (s *survivor) memfd(size int, seals int) int {
	s.Helper()
	file, err := unix.MemfdCreate("offender", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	s.ok(err)
	s.ok(unix.Ftruncate(file, int64(size)))
	s.ok(second(unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, seals)))
	return file
}

// Guarantees 7 and 10.
func TestFloodOfBellsAndDescriptorsIsBounded(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		o := s.offend(s.paths[0])
		file := s.memfd(4096, sys.SizeSeals)
		defer sys.Close(file)
		before := len(descriptors())
		const kept = wire.MaxReads + wire.MaxShares
		for i := range kept + rounds(2*kept) {
			o.pass(fileMark, file)
			o.pass(byte(i), file, file, file)
			o.write(noise()[i:][:64])
			if i%256 == 0 {
				s.advance()
			}
		}
		o.write(noise()[:rounds(64<<10)])
		s.rest()
		if grown := len(descriptors()) - before; grown > kept {
			s.Fatalf("the node holds %d of the peer's descriptors", grown)
		}
		o.served()
		o.hangUp()
		o.lost(hungUp)
	})
}

// Guarantee 4. A node that kept the peer's own end of the socket would never see it close.
func TestPeerCannotHideItsDeath(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		o := s.offend(s.paths[0])
		o.pass(fileMark, o.link.Fd())
		o.hangUp()
		o.lost(hungUp)
	})
}

// regionHead is what a region's file has ahead of its bytes.
const regionHead = 64 << 10

// grant has the survivor attach a region, for which the offender passes this file.
func (o *offender) grant(handle uint64, file, size int) *weft.Remote {
	s := o.s
	s.Helper()
	defer sys.Close(file)
	var remote *weft.Remote
	var err error
	attached := make(chan struct{})
	go func() {
		defer close(attached)
		remote, err = o.ep.Attach(background, o.regions[0].Key())
	}()
	o.readUntil(wire.Attach)
	o.pass(fileMark, file)
	offer := wire.Grant{Result: wire.Offered, Rights: wire.AllRights, Size: size}
	o.post(frame{kind: wire.Attached, a: handle, b: offer.Word()})
	s.await("Attach returns", attached)
	s.ok(err)
	return remote
}

// Guarantee 10. A load from a mapping beyond its file's end would crash the process.
func TestFileThatCouldShrinkIsNotMapped(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		o := s.offend(s.paths[0])
		for i, c := range []struct {
			size, seals int
			mapped      bool
		}{
			{targetSize, sys.SizeSeals, true},
			{targetSize, 0, false},
			{targetSize, sys.SizeSeals &^ unix.F_SEAL_SHRINK, false},
			{targetSize - 4096, sys.SizeSeals, false},
		} {
			mapped, reason := o.grant(uint64(i+1), s.memfd(regionHead+c.size, c.seals), targetSize).Mapped()
			if mapped != c.mapped {
				s.Fatalf("%+v: mapped is %v, %s", c, mapped, reason)
			}
		}
		o.hangUp()
		o.lost(hungUp)
	})
}

// Guarantee 10. The files cost the peer nothing, and together they are larger than
// the address space, which the node needs for its heap and its other peers.
func TestHugeFilesLeaveTheNodeItsAddressSpace(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		o := s.offend(s.paths[0])
		page := s.memfd(regionHead+wire.PageSize, sys.SizeSeals)
		o.pass(fileMark, page)
		sys.Close(page)
		o.post(frame{kind: wire.IPCShare, a: wire.PageSlot, b: wire.PageSize})
		for slot := range wire.MaxShares {
			size := wire.MaxMessage >> (max(slot-128, 0) / 6) // the later ones fill the gaps
			file := s.memfd(regionHead+size, sys.SizeSeals)
			o.pass(fileMark, file)
			sys.Close(file)
			o.post(frame{kind: wire.IPCShare, a: uint64(slot), b: uint64(size)})
		}
		o.served()
		p := s.connect(s.paths[0], script{})
		s.advance(p)
		p.finish()
		o.hangUp()
		o.lost(hungUp)
	})
}
