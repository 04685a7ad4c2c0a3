package ibverbs

import "structs"

// These are the structures of libibverbs's extended verbs, and those of libefa. abi.go says how they are checked.

// extendedOps mirrors the end of struct verbs_context, which lies just before its struct ibv_context. It grows
// toward lower addresses.
type extendedOps struct {
	_                 structs.HostLayout
	allocNullMR       uintptr
	_                 [11]uintptr
	allocParentDomain uintptr
	deallocTD         uintptr
	allocTD           uintptr
	_                 [8]uintptr
	createCQEx        uintptr
	_                 [7]uintptr
	createQPEx        uintptr
	getSRQNumber      uintptr
	createSRQEx       uintptr
	openXRCD          uintptr
	closeXRCD         uintptr
	_                 uintptr
	size              uintptr
}

// parentDomainInitAttr mirrors struct ibv_parent_domain_init_attr.
type parentDomainInitAttr struct {
	_  structs.HostLayout
	pd uintptr `c:"pd"`
	td uintptr `c:"td"`
	_  [4]uintptr
}

// cqInitAttrEx mirrors struct ibv_cq_init_attr_ex.
type cqInitAttrEx struct {
	_       structs.HostLayout
	size    uint32 `c:"cqe"`
	_       uintptr
	channel uintptr `c:"channel"`
	vector  uint32  `c:"comp_vector"`
	fields  uint64  `c:"wc_flags"`
	mask    uint32  `c:"comp_mask"`
	flags   uint32  `c:"flags"`
	_       uintptr
}

// qpInitAttrEx mirrors struct ibv_qp_init_attr_ex, which begins as struct ibv_qp_init_attr does.
type qpInitAttrEx struct {
	_       structs.HostLayout
	_       uintptr
	sendCQ  uintptr `c:"send_cq"`
	recvCQ  uintptr `c:"recv_cq"`
	_       uintptr
	sends   uint32  `c:"cap.max_send_wr"`
	recvs   uint32  `c:"cap.max_recv_wr"`
	sendSGE uint32  `c:"cap.max_send_sge"`
	recvSGE uint32  `c:"cap.max_recv_sge"`
	inline  uint32  `c:"cap.max_inline_data"`
	kind    Service `c:"qp_type"`
	_       int32
	mask    uint32  `c:"comp_mask"`
	pd      uintptr `c:"pd"`
	xrcd    uintptr `c:"xrcd"`
	_       [6]uintptr
	sendOps uint64 `c:"send_ops_flags"`
}

// queuePairEx mirrors the start of struct ibv_qp_ex, whose functions build work requests in the send queue.
type queuePairEx struct {
	_              structs.HostLayout
	_              [queuePairSize + 8]byte
	id             uint64 `c:"wr_id"`
	flags          uint32 `c:"wr_flags"`
	_              [4]uintptr
	read           uintptr `c:"wr_rdma_read"`
	write          uintptr `c:"wr_rdma_write"`
	writeImmediate uintptr `c:"wr_rdma_write_imm"`
	_              [4]uintptr
	setAddress     uintptr `c:"wr_set_ud_addr"`
	_              uintptr
	setInline      uintptr `c:"wr_set_inline_data"`
	_              uintptr
	setSGE         uintptr `c:"wr_set_sge"`
	_              uintptr
	start          uintptr `c:"wr_start"`
	complete       uintptr `c:"wr_complete"`
}

// efaDeviceAttr mirrors the start of struct efadv_device_attr. The library is told its length.
type efaDeviceAttr struct {
	_       structs.HostLayout
	_       [3]uint64
	caps    uint32 `c:"device_caps"`
	maxRDMA uint32 `c:"max_rdma_size"`
}

// efaQPInitAttr mirrors the start of struct efadv_qp_init_attr. The library is told its length. In older versions
// the fields after driverType are reserved, and must be 0.
type efaQPInitAttr struct {
	_            structs.HostLayout
	_            uint64
	driverType   uint32
	flags        uint16
	serviceLevel uint8
	_            uint8
}

// These are constants of verbs.h and efadv.h.
const (
	// SRD is IBV_QPT_DRIVER, which on an EFA device is the scalable reliable datagram.
	SRD Service = 0xff

	// OnDemand is IBV_ACCESS_ON_DEMAND: the device faults the pages in, and none is pinned.
	OnDemand Access = 1 << 6

	// InfiniBand is a value of Port.LinkLayer.
	InfiniBand = 1

	// These are the sizes of struct ibv_qp and struct ibv_context.
	queuePairSize, contextSize = 120 + mutexSize, 288 + mutexSize

	cqHasFlags, cqSingleThreaded, cqWithLengthAndQP = 1, 1, 1 | 1<<2

	qpHasPD, qpHasSendOps = 1, 1 << 6

	withWrite, withWriteImmediate, withSend, withSendImmediate, withRead = 1, 2, 4, 8, 16

	efaSRD, efaReads, efaWrites, efaInlineWrites = 0, 1, 1 << 3, 1 << 1
)
