package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestSliceNamesJustItsBytes(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		const size = 3 * rig.Eager
		vector := func(p []byte) weft.Buffer { return weft.Vector(p[:5], nil, p[5:rig.Eager], p[rig.Eager:]) }
		want := rig.Payload(1, size)
		for _, part := range [][2]int{{0, size}, {0, 0}, {size, size}, {1, 4}, {5, rig.Eager}, {3, 9}, {4, size - 1}} {
			from, to := part[0], part[1]
			for _, kinds := range [][2]func([]byte) weft.Buffer{{weft.Bytes, vector}, {vector, weft.Bytes}} {
				got := make([]byte, size)
				r.Pass(a, b, kinds[0](want).Slice(from, size).Slice(0, to-from), kinds[1](got).Slice(from, to))
				r.Same(fmt.Sprint("the part ", part), got, slices.Concat(make([]byte, from), want[from:to], make([]byte, size-to)))
			}
		}
	})
}

func TestGPUMemoryCanBeSliced(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		d, want := r.Duo(weft.Config{}), rig.Payload(1, 1000)
		for _, kind := range []string{"device", "pinned"} {
			out, in := r.Block(kind, len(want)), r.Block(kind, len(want))
			r.Carry(d, out.Set(want).Slice(100, 900).Slice(7, 507), in.Buffer.Slice(0, 500))
			in.Holds(want[107:607], kind)
		}
	})
}

func TestSliceOutOfRangePanics(t *testing.T) {
	p := make([]byte, 10, 20)
	for _, buf := range []weft.Buffer{weft.Bytes(p), weft.Vector(p[:5], p[5:])} {
		for _, part := range [][2]int{{-1, 5}, {6, 5}, {0, 11}, {11, 11}} {
			func() {
				defer func() {
					want := fmt.Sprintf("Slice(%d, %d) is out of range for a Buffer of 10 bytes", part[0], part[1])
					if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
						t.Errorf("the panic is %q, want %q", got, want)
					}
				}()
				buf.Slice(part[0], part[1])
			}()
		}
	}
}

func TestNumbersTravelAsTheyLieInMemory(t *testing.T) {
	type weight float32
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, owner, a, b := r.Nodes(weft.Config{})
		raw := make([]byte, 4)
		r.Pass(a, b, weft.Numbers([]uint16{0x0102, 0x0304}), weft.Bytes(raw))
		r.Same("two numbers", raw, []byte{2, 1, 4, 3})

		want, got := []weight{1.5, -2, 3e9}, make([]weight, 3)
		if st := r.Pass(a, b, weft.Numbers(want), weft.Numbers(got)); st.Len != 12 || !slices.Equal(got, want) {
			r.Fatalf("%d bytes brought %v", st.Len, got)
		}

		region := r.Region(owner, true, 16, rig.AllRights)
		r.OK(errors.Join(r.Attach(a, region.Key()).Put(r.Ctx, 4, weft.Numbers(want)), a.Flush(r.Ctx)))
		view, err := weft.View[weight](region.Bytes())
		r.OK(err)
		if !slices.Equal(view, append([]weight{0}, want...)) {
			r.Fatalf("the region holds %v", view)
		}
		view[0] = 2
		r.Same("what was stored through the view", region.Bytes()[:4], []byte{0, 0, 0, 0x40})
		_, err = weft.View[weight](region.Bytes()[:7])
		r.Is(err, nil, "7 bytes as []conformance.weight", "not a multiple of 4")
		_, err = weft.View[weight](region.Bytes()[2:6])
		r.Is(err, nil, "not aligned to 4 bytes")
	})
}

func TestLocalRegistrationServesEveryPath(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		const size = 2 * rig.Eager
		for id := range 2 { // The second mapping most likely has the address of the first.
			mapping, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
			r.OK(err)
			buf := weft.Bytes(mapping)
			registration, err := weft.RegisterLocal(buf)
			r.OK(err)
			copy(mapping, rig.Payload(id, size))
			r.Pass(a, b, buf.Slice(0, size), buf.Slice(size, 2*size))
			r.Same("the mapping", mapping, bytes.Repeat(rig.Payload(id, size), 2))
			r.OK(errors.Join(registration.Close(), unix.Munmap(mapping)))
			r.Is(registration.Close(), net.ErrClosed)
		}
	})
}

func TestLocalRegistrationsAreCheckedAndLimited(t *testing.T) {
	r, p := rig.New(t, "tcp"), make([]byte, 2)
	_, err := weft.RegisterLocal(weft.Vector(p[:1], p[1:]))
	r.Is(err, nil, "register each of its pieces")
	for range 2 {
		open := make([]*weft.Registration, 4096)
		for i := range open {
			open[i], err = weft.RegisterLocal(weft.Bytes(p[:i%3]))
			r.OK(err)
		}
		_, err = weft.RegisterLocal(weft.Bytes(p))
		r.Is(err, weft.ErrLimit, "4096 registrations")
		for _, registration := range open {
			r.OK(registration.Close())
		}
	}
}
