package mrcache

import (
	"runtime"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
)

func TestKeptMemoryIsRegisteredOnceWhateverElseIs(t *testing.T) {
	l := newCountingCache(t)
	p := mapping(t, 4096)
	kept := Keep(mem.Bytes(p))
	l.use(mem.Bytes(p[100:200]))
	heap := make([]byte, minRegistered+maxCached+1)
	for i := range maxCached + 1 {
		l.use(mem.Bytes(heap[i:][:minRegistered]))
	}
	held := l.hold(mem.Bytes(p), Access{})
	l.has(maxCached+2, maxCached+1)
	if held.Remote != 0 {
		t.Fatalf("peers have the rights %v", held.Remote)
	}

	kept.End()
	l.has(maxCached+2, maxCached+1)
	held.Release()
	l.has(maxCached+2, maxCached)
	if ref, _, _ := l.Lookup(mem.Bytes(p), Access{}); ref != nil {
		t.Fatal("the registration has outlived its Extent")
	}
	l.use(mem.Bytes(heap[:minRegistered]))
	l.has(maxCached+3, maxCached)
	runtime.KeepAlive(heap)
}
