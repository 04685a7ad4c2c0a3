package mapped

import (
	"fmt"
	"sync/atomic"
)

// A sparse file costs a peer nothing, whatever its size, and a Go program dies when its heap finds no address
// space. So all views together may take a quarter of a 47-bit address space, and no one peer can use that up.
const (
	maxOfPeer = 4 << 40
	maxOfAll  = 32 << 40
)

// Quota counts the bytes of one peer's views. The zero Quota is empty.
type Quota struct{ used atomic.Int64 }

var usedByAll atomic.Int64

func (q *Quota) reserve(size int) error {
	own, all := q.used.Add(int64(size)), usedByAll.Add(int64(size))
	if own <= maxOfPeer && all <= maxOfAll {
		return nil
	}
	q.release(size)
	return fmt.Errorf("this process maps at most %d TiB of one peer's memory, and %d TiB of all its peers'",
		maxOfPeer>>40, maxOfAll>>40)
}

func (q *Quota) release(size int) {
	q.used.Add(-int64(size))
	usedByAll.Add(-int64(size))
}
