//go:build linux && (amd64 || arm64) && !noffi

package ffi

import (
	"sync/atomic"
	"testing"
	"time"
)

func TestNobodySavesTheHandlersWhileALibraryMayHaveSetItsOwn(t *testing.T) {
	var restored atomic.Bool
	restore, early := KeepSignals(), make(chan bool)
	go func() {
		defer KeepSignals()()
		early <- !restored.Load()
	}()
	time.Sleep(20 * time.Millisecond)
	restored.Store(true)
	restore()
	if <-early {
		t.Fatal("two callers had them at once")
	}
}
