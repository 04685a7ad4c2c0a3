package shm

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This layout is protocol version 1. Peers of every release depend on it.
func TestSegmentIsFixed(t *testing.T) {
	dialler, listener := pair(t)
	dialler.Arm(false)
	listener.Arm(true)
	if control := dialler.segment; control[384] != 1 || control[128] != 3 {
		t.Errorf("the sides sleep for %d and %d", control[384], control[128])
	}
	long := strings.Repeat("x", 41)
	for _, l := range []*link{dialler, listener} {
		for _, payload := range []string{long[:40], long, long} {
			if l.Post(wire.Header{Kind: wire.Eager, A: 2, B: 3}, []byte(payload)) == transport.NoRoom {
				t.Fatal("an empty ring is full")
			}
		}
	}
	const (
		zeros       = "\x00\x00\x00\x00\x00\x00\x00"
		rings, ring = 64 << 10, 32 << 10
		areas, area = rings + 2*ring, 4 << 20
		words       = "\x02" + zeros + "\x03" + zeros
	)
	if len(dialler.segment) != areas+2*area {
		t.Fatalf("a segment has %d bytes", len(dialler.segment))
	}
	for side := range 2 {
		for offset, want := range map[int]string{
			rings + side*ring:       "\x01\x28\x00\x00\x00\x00\x00\x00" + words + long[:40],
			rings + side*ring + 64:  "\x01\x29\x00\x00\x01\x00\x00\x00" + words + "\x01",
			rings + side*ring + 128: "\x01\x29\x00\x00\x02\x00\x00\x00" + words + "\x00",
			areas + side*area:       long + "\x00",
			areas + side*area + 64:  long + "\x00",
		} {
			if got := string(dialler.segment[offset:][:len(want)]); got != want {
				t.Errorf("at %d it has %q, want %q", offset, got, want)
			}
		}
	}
}
