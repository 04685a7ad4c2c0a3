package owner

import (
	"sync"
	"time"
)

// maxReadings is how often a table is read for one socket. The kernel gives it in parts, and can skip a
// socket when others come and go meanwhile.
const maxReadings = 5

// table is a source that can only list every socket. Concurrent callers share one reading of the list.
type table struct {
	read    func() (map[ends]uint32, error)
	release func()

	mu     sync.Mutex
	began  time.Time // When the reading of owners began.
	owners map[ends]uint32
}

func (t *table) uid(e ends) (uint32, error) {
	for range maxReadings {
		owners, err := t.readSince(time.Now())
		if err != nil {
			return 0, err
		}
		uid, listed := owners[e]
		if listed {
			return uid, nil
		}
	}
	return 0, ErrNoSocket
}

// readSince returns a reading that began after this time. An older one may have the owner of an
// earlier socket with the same ends.
func (t *table) readSince(asked time.Time) (map[ends]uint32, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.began.After(asked) {
		return t.owners, nil
	}
	began := time.Now()
	owners, err := t.read()
	if err != nil {
		return nil, err
	}
	t.began, t.owners = began, owners
	return owners, nil
}

func (t *table) close() { t.release() }
