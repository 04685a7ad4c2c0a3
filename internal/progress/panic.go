package progress

import (
	"errors"

	"github.com/weftcomm/weft/internal/proto"
)

var errUnwound = errors.New("its caller has panicked")

// Abandon has the next Repair cancel op, whose caller is being unwound by a panic.
func (d *Driver) Abandon(op *proto.Op) { d.abandoned = append(d.abandoned, op) }

// Repair readies the driver for Unlock after a panic under the lock. It calls Engine.Repair, and also
// undoes what the call had begun here.
func (d *Driver) Repair(c *proto.Conn, panicked any) {
	d.Engine.Repair(c, panicked)
	d.turn, d.nap = 0, 0
	d.setAwaited(nil)
	// The panic may have come while d.hot was being compacted.
	d.hot = d.hot[:0]
	for _, m := range d.members {
		if m != nil && m.hot {
			d.hot = append(d.hot, m)
		}
	}
	d.applyChanges()
	for _, op := range d.abandoned {
		d.Cancel(op, errUnwound)
	}
	d.abandoned, d.Attention = nil, true
}
