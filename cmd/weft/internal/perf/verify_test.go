package perf

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestCheckCoversEveryByte(t *testing.T) {
	for size := 1; size < 30; size++ {
		for at := range size {
			out, in, buf := newPattern(3, true), newPattern(3, true), make([]byte, size)
			out.fill(buf)
			if in.check(buf) != nil {
				t.Fatalf("a true message of %d bytes was refused", size)
			}
			out.fill(buf)
			buf[at] ^= 0x80
			if err := in.check(buf); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("byte %d of message 2", at)) {
				t.Fatalf("a flip at %d of %d gave %v", at, size, err)
			}
		}
	}
}

func TestCheckRefusesAnotherMessage(t *testing.T) {
	stale := newPattern(0, true)
	stale.next()
	others := map[string]pattern{"turn": stale, "thread": newPattern(1, true), "direction": newPattern(0, false)}
	for name, other := range others {
		in, buf := newPattern(0, true), make([]byte, 1)
		other.fill(buf)
		if in.check(buf) == nil {
			t.Errorf("a message of another %s passed", name)
		}
	}
}

func TestSweep(t *testing.T) {
	for _, c := range [][]int{{8}, {0, 1, 2, 4}, {8, 16, 32}, {3, 6, 12, 20}, {0, 1}} {
		if got := Sweep(c[0], c[len(c)-1]); !slices.Equal(got, c) {
			t.Errorf("got %v, want %v", got, c)
		}
	}
}
