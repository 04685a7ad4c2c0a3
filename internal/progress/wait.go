package progress

import (
	"context"

	"github.com/weftcomm/weft/internal/proto"
)

// One wait in pollAllEvery polls every hot link, even though its own has what it wants. It is a power of two.
const pollAllEvery = 128

// keptSleepers bounds the sleepers kept for reuse.
const keptSleepers = 256

// sleeper is a parked goroutine. Its Op follows the one that it waits for.
type sleeper struct {
	op   proto.Op
	wake chan struct{}
}

// MayUseFastPath reports whether a wait on c may look at c alone. If not, the wait
// is to go through Wait.
func (d *Driver) MayUseFastPath(c *proto.Conn) bool {
	if c.Ended() || d.waits%pollAllEvery == 0 {
		return false
	}
	m := d.members[c.Slot]
	m.moved = true
	d.waits++
	return m.hot
}

// MayPollMemoryOnly is MayUseFastPath for a wait that would poll a word of memory and no link.
func (d *Driver) MayPollMemoryOnly() bool {
	if d.waits%pollAllEvery == 0 {
		return false
	}
	d.waits++
	return true
}

// Wait returns nil when op is no longer pending, or the context's error. It
// may release the lock meanwhile.
func (d *Driver) Wait(ctx context.Context, op *proto.Op) error {
	if !op.Pending() {
		return nil
	}
	if c := op.Conn; c != nil && d.MayUseFastPath(c) {
		c.TryComplete(op)
		if !op.Pending() {
			return nil
		}
	} else {
		d.PrepareWait(c)
		d.waits++
		d.effort += clockEffort / 2
	}
	for {
		d.spin(ctx, op)
		if !op.Pending() {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		d.ArmWatch(op)
		if !op.Pending() {
			return nil
		}
		d.park(ctx, op)
		if !op.Pending() {
			return nil
		}
	}
}

func (d *Driver) park(ctx context.Context, op *proto.Op) {
	s := d.newSleeper()
	s.op.Follow(op)
	d.parked++
	d.Attention = true
	d.Unlock()
	select {
	case <-s.wake:
	case <-ctx.Done():
	}
	d.Lock()
	if s.op.Pending() {
		s.op.Unfollow(op)
		d.parked--
	}
	select {
	case <-s.wake: // The wake-up came together with the end of the context.
	default:
	}
	d.sleepers.Put(s, keptSleepers)
}

func (d *Driver) newSleeper() *sleeper {
	s := d.sleepers.Get()
	if s.wake != nil {
		return s
	}
	s.wake = make(chan struct{}, 1)
	s.op.Wake = func() {
		d.parked--
		d.woke = true
		s.wake <- struct{}{}
	}
	return s
}
