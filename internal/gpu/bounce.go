package gpu

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
)

const (
	// maxBounce bounds the bounce buffers of a GPU, in bytes.
	maxBounce = 1 << 30

	// A connection gets more than its first bounce buffer only while they take up to maxExtraBounce bytes in all,
	// which leaves room for other connections, and while the program has freeForExtraBounce bytes left.
	maxExtraBounce     = maxBounce / 2
	freeForExtraBounce = 1 << 30
)

var errNoExtraBounce = errors.New("the GPU has little memory free")

// NewBounceBuffer implements mem.Device.
func (d *Device) NewBounceBuffer(extra bool) (a *mem.Allocation, free func(), err error) {
	limit := int64(maxBounce)
	if extra {
		limit = maxExtraBounce
		if room, _, err := d.Memory(); err != nil || room < freeForExtraBounce {
			return nil, nil, errNoExtraBounce
		}
	}
	m, err := d.allocBounce(limit)
	if err != nil {
		return nil, nil, fmt.Errorf("there is no bounce buffer for memory that the peer cannot map: %w", err)
	}
	return &m.Allocation, func() {
		d.whenUnparked(func() {
			_ = m.Free() // This fails only if the context has failed.
			d.bounceBytes.Add(-mem.BounceSize)
		})
	}, nil
}

// allocBounce allocates a bounce buffer, unless all of them would then take more than limit bytes.
func (d *Device) allocBounce(limit int64) (*Memory, error) {
	if d.bounceBytes.Add(mem.BounceSize) > limit {
		d.bounceBytes.Add(-mem.BounceSize)
		return nil, fmt.Errorf("other endpoints hold all %d MiB of them", limit>>20)
	}
	defer d.watched.enter().Add(-1)
	m, err := d.alloc(OnDevice, mem.BounceSize)
	if err != nil {
		d.bounceBytes.Add(-mem.BounceSize)
	}
	return m, err
}

// BounceBytes returns the size of the GPU's bounce buffers.
func (d *Device) BounceBytes() int { return int(d.bounceBytes.Load()) }
