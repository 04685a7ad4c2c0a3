// Package waits lets package cuda tell a node's snapshots of its streams, which
// belong to no node.
package waits

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// Wait is something that has begun and is not over.
type Wait struct {
	Since     time.Duration // by sys.Now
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

// Add has All ask s, until Remove.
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
