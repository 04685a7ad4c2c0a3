package relaytest

import (
	"bytes"
	"sync"
	"sync/atomic"
	"testing"
)

// Tap passes connections on to one address, and keeps what crosses it.
type Tap struct {
	Address string

	flip atomic.Bool
	mu   sync.Mutex
	seen map[bool][]byte // The key says whether the bytes came from a dialler.
}

// StartTap runs a Tap until the test ends.
func StartTap(tb testing.TB, target string) *Tap {
	tb.Helper()
	r := Start(tb, target, 0)
	t := &Tap{Address: r.Address, seen: map[bool][]byte{}}
	r.Meddle.Store(new(t.record))
	return t
}

func (t *Tap) record(_ int, fromDialler bool, piece []byte) (pass bool) {
	if fromDialler && t.flip.Swap(false) {
		piece[len(piece)-1] ^= 1
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seen[fromDialler] = append(t.seen[fromDialler], piece...)
	return true
}

// Flip changes the last bit of what next comes from a dialler.
func (t *Tap) Flip() { t.flip.Store(true) }

// Saw reports whether text has crossed in either direction.
func (t *Tap) Saw(text string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return bytes.Contains(t.seen[true], []byte(text)) || bytes.Contains(t.seen[false], []byte(text))
}
