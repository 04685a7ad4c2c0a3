package verbs

import (
	"slices"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// railsPerSRQ is how many rails share one receive queue. A posted buffer cannot be taken back, so a small
	// queue lets memory be freed sooner.
	railsPerSRQ = 16
	slabSize    = packet.Buffers * packet.PacketSize
)

// sharedRecvQueue is a shared receive queue (SRQ) with its buffers. It has a buffer for each packet that the
// peers of its rails have credit for, so no send finds the receiver not ready. A rail takes whichever buffers
// its packets land in, and posts them again.
type sharedRecvQueue struct {
	handle ibverbs.SRQ
	slabs  [railsPerSRQ]block // Each is set before its buffers are posted.

	// The device's lock guards these.
	size  int // The number of slabs.
	spare int // Posted buffers that are in no rail's quota.
	users int
}

// buffer returns the memory and the lkey of the receive buffer with this id.
func (srq *sharedRecvQueue) buffer(id int) (bytes []byte, lkey uint32) {
	s := &srq.slabs[id/packet.Buffers]
	return s.bytes[id%packet.Buffers*packet.PacketSize:][:packet.PacketSize], s.LKey
}

// attachSRQ gives r a shared receive queue that has enough buffers for it. It may have to post some first.
func (d *device) attachSRQ(r *qpRail) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.IndexFunc(d.srqs, func(srq *sharedRecvQueue) bool { return srq.spare >= packet.Buffers })
	if i < 0 {
		i = slices.IndexFunc(d.srqs, func(srq *sharedRecvQueue) bool { return srq.size < railsPerSRQ })
	}
	if i < 0 {
		srq := new(sharedRecvQueue)
		srq.handle, err = retryAfterEviction(func() (ibverbs.SRQ, error) {
			return d.NewSRQ(railsPerSRQ * packet.Buffers)
		})
		if err != nil {
			return err
		}
		i, d.srqs = len(d.srqs), append(d.srqs, srq)
	}
	srq := d.srqs[i]
	r.srq = srq
	srq.users++
	if srq.spare < packet.Buffers {
		if err := d.growSRQ(srq, r); err != nil {
			return err
		}
	}
	srq.spare, r.quota = srq.spare-packet.Buffers, packet.Buffers
	return nil
}

func (d *device) growSRQ(srq *sharedRecvQueue, r *qpRail) error {
	s, err := d.newBlock(slabSize, ibverbs.LocalWrite)
	if err != nil {
		return err
	}
	srq.slabs[srq.size] = s
	for i := range packet.Buffers {
		r.Repost(srq.size*packet.Buffers + i)
	}
	srq.size++
	r.Flush(true)
	if r.fault == nil {
		srq.spare += packet.Buffers
	}
	return r.fault
}

// detachSRQ undoes attachSRQ, once r's queue pair is destroyed.
func (d *device) detachSRQ(r *qpRail) {
	d.mu.Lock()
	defer d.mu.Unlock()
	srq := r.srq
	srq.spare, srq.users = srq.spare+r.quota, srq.users-1
	if srq.users > 0 {
		return
	}
	srq.handle.Close()
	for _, s := range srq.slabs[:srq.size] {
		s.free()
	}
	d.srqs = slices.DeleteFunc(d.srqs, func(other *sharedRecvQueue) bool { return other == srq })
}
