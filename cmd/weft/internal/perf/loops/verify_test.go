package loops

import (
	"fmt"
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
