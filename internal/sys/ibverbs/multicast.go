package ibverbs

import "unsafe"

// MulticastQP is the QP number to which a datagram for a multicast group is addressed.
const MulticastQP = 0xffffff

// Attach has a UD QP receive the datagrams of a multicast group. It is for RoCE, where a group has no LID.
func (qp QP) Attach(group [16]byte) error {
	return call("ibv_attach_mcast", qp.Handle, uintptr(unsafe.Pointer(&group)), 0)
}

// Detach undoes Attach. A QP cannot be destroyed while it is attached.
func (qp QP) Detach(group [16]byte) error {
	return call("ibv_detach_mcast", qp.Handle, uintptr(unsafe.Pointer(&group)), 0)
}
