package verbs

import (
	"slices"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// poolRails share one receive queue. A buffer cannot be taken back from it, so a
	// small pool lets memory go sooner.
	poolRails = 16
	slabSize  = packet.Buffers * packet.PacketSize
)

// pool is a shared receive queue. It has a buffer for each packet that its rails'
// peers have credit for, so none finds the receiver not ready. A rail takes whichever
// buffers its packets land in, and posts them again.
type pool struct {
	srq   ibverbs.SRQ
	slabs [poolRails]block // each is set before its buffers are posted

	// These are under the device's lock.
	size  int // slabs
	spare int // buffers that are posted, and that no rail counts on
	users int
}

// buffer returns the memory of a receive.
func (p *pool) buffer(id int) (bytes []byte, key uint32) {
	s := &p.slabs[id/packet.Buffers]
	return s.bytes[id%packet.Buffers*packet.PacketSize:][:packet.PacketSize], s.Key
}

// join gives r a pool with buffers for it. It may have to post some first.
func (d *device) join(r *qpRail) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.IndexFunc(d.pools, func(p *pool) bool { return p.spare >= packet.Buffers })
	if i < 0 {
		i = slices.IndexFunc(d.pools, func(p *pool) bool { return p.size < poolRails })
	}
	if i < 0 {
		p := new(pool)
		p.srq, err = shedding(func() (ibverbs.SRQ, error) { return d.NewSRQ(poolRails * packet.Buffers) })
		if err != nil {
			return err
		}
		i, d.pools = len(d.pools), append(d.pools, p)
	}
	p := d.pools[i]
	r.pool = p
	p.users++
	if p.spare < packet.Buffers {
		if err := d.grow(p, r); err != nil {
			return err
		}
	}
	p.spare, r.quota = p.spare-packet.Buffers, packet.Buffers
	return nil
}

func (d *device) grow(p *pool, r *qpRail) error {
	s, err := d.newBlock(slabSize, ibverbs.LocalWrite)
	if err != nil {
		return err
	}
	p.slabs[p.size] = s
	for i := range packet.Buffers {
		r.Repost(p.size*packet.Buffers + i)
	}
	p.size++
	r.Flush(true)
	if r.fault == nil {
		p.spare += packet.Buffers
	}
	return r.fault
}

// leave undoes join, once r's queue pair is destroyed.
func (d *device) leave(r *qpRail) {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := r.pool
	p.spare, p.users = p.spare+r.quota, p.users-1
	if p.users > 0 {
		return
	}
	p.srq.Close()
	for _, s := range p.slabs[:p.size] {
		s.free()
	}
	d.pools = slices.DeleteFunc(d.pools, func(other *pool) bool { return other == p })
}
