// Package waits is a registry of what CUDA streams are waiting for. Those streams belong to no node, so package
// cuda adds them here, and every node's snapshot lists them.
package waits

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// Wait describes something that has begun and has not finished.
type Wait struct {
	Since     time.Duration // This is when it began, by sys.Now.
	What, Why string
}

// Source has at most one Wait at a time.
type Source interface {
	Waiting() (Wait, bool)
}

var sources struct {
	sync.Mutex
	all map[Source]struct{}
}

// Add registers s with All, until Remove.
func Add(s Source) {
	sources.Lock()
	defer sources.Unlock()
	if sources.all == nil {
		sources.all = map[Source]struct{}{}
	}
	sources.all[s] = struct{}{}
}

// Remove undoes Add.
func Remove(s Source) {
	sources.Lock()
	defer sources.Unlock()
	delete(sources.all, s)
}

// All returns the waits of the process, in no order.
func All() (all []Wait) {
	sources.Lock()
	asked := slices.Collect(maps.Keys(sources.all))
	sources.Unlock()
	for _, s := range asked {
		if w, ok := s.Waiting(); ok {
			all = append(all, w)
		}
	}
	return all
}
