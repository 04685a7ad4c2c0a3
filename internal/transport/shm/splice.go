package shm

import (
	"fmt"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// announceBytes is how much of a pipe a sleeping reader is woken for. A wake-up costs as much CPU time as
// a copy of several frames.
const announceBytes = 512 << 10

func (*link) Splices() bool     { return true }
func (*link) PassesPages() bool { return false }

// PostPipe has the kernel copy a file's pages straight into the ring. While the pipe has more, the
// reader's wake-up can wait: the caller goes on posting, or else sleeps or cancels, and so calls Arm or Reclaim.
func (l *link) PostPipe(h wire.Header, pipe *sys.Pipe, n int) transport.PostResult {
	sys.RaceSync()
	slot := &l.out.slots[l.out.at.slots%slotCount]
	before := l.out.at
	place, ok := l.out.reserve(slot, n)
	if !ok {
		l.announcePiped()
		return transport.NoRoom
	}
	if err := pipe.Take(place); err != nil {
		l.out.at = before
		l.fault.Store(new(fmt.Errorf("reading a payload from its pipe: %w", err)))
		return transport.NoRoom
	}
	l.publish(slot, h, place)
	l.unannounced += n
	if pipe.Len() == 0 || l.unannounced >= announceBytes {
		l.announce()
	}
	return transport.Sent
}

// announcePiped makes the wake-up that PostPipe has put off, if it has.
func (l *link) announcePiped() {
	if l.unannounced > 0 {
		l.announce()
	}
}

var _ transport.Splicer = (*link)(nil)
