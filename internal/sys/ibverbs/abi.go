package ibverbs

import "structs"

// These are libibverbs's structures, or as much of their start as Weft reads. Each
// tag names the C field, and a test holds the offsets against the installed header.

// device mirrors the start of struct ibv_device.
type device struct {
	_         structs.HostLayout
	_         [2]uintptr
	_         int32
	transport int32    `c:"transport_type"`
	name      [64]byte `c:"name"`
}

// context mirrors the start of struct ibv_context.
type context struct {
	_           structs.HostLayout
	device      uintptr `c:"device"`
	_           [11]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	notifyCQ    uintptr `c:"ops.req_notify_cq"`
	_           [7]uintptr
	postSRQRecv uintptr `c:"ops.post_srq_recv"`
	_           [4]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	_           int32
	asyncFd     int32 `c:"async_fd"`
	vectors     int32 `c:"num_comp_vectors"`
}

// deviceAttr mirrors struct ibv_device_attr.
type deviceAttr struct {
	_             structs.HostLayout
	_             [24]uint32
	vendor        uint32 `c:"vendor_id"`
	_             [2]uint32
	maxQP         int32 `c:"max_qp"`
	maxQPWR       int32 `c:"max_qp_wr"`
	_             [4]int32
	maxCQE        int32 `c:"max_cqe"`
	_             [2]int32
	maxRdAtom     int32 `c:"max_qp_rd_atom"`
	_             [2]int32
	maxInitRdAtom int32 `c:"max_qp_init_rd_atom"`
	_             int32
	atomics       Atomics `c:"atomic_cap"`
	_             [12]int32
	maxSRQWR      int32 `c:"max_srq_wr"`
	_             int32
	_             uint64
}

// Port mirrors the start of struct ibv_port_attr.
type Port struct {
	_          structs.HostLayout
	State      int32 `c:"state"`
	MaxMTU     int32 `c:"max_mtu"`
	MTU        int32 `c:"active_mtu"` // It is an enum ibv_mtu: 1 for 256 bytes, up to 5 for 4,096.
	_          [2]uint32
	MaxMessage uint32 `c:"max_msg_sz"`
	_          [2]uint32
	Partitions uint16 `c:"pkey_tbl_len"`
	LID        uint16 `c:"lid"`
	_          [7]byte
	Width      uint8 `c:"active_width"`
	Speed      uint8 `c:"active_speed"`
	_          uint8
	LinkLayer  uint8 `c:"link_layer"`
	Flags      uint8 `c:"flags"`
	_          [4]byte
}

// GID mirrors struct ibv_gid_entry, one address of a port.
type GID struct {
	_         structs.HostLayout
	Raw       [16]byte `c:"gid"`
	Index     uint32   `c:"gid_index"`
	Port      uint32   `c:"port_num"`
	Type      uint32   `c:"gid_type"`
	Interface uint32   `c:"ndev_ifindex"`
}

// memoryRegion mirrors the start of struct ibv_mr.
type memoryRegion struct {
	_    structs.HostLayout
	_    [4]uintptr
	_    uint32
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

// compChannel mirrors the start of struct ibv_comp_channel.
type compChannel struct {
	_  structs.HostLayout
	_  uintptr
	fd int32 `c:"fd"`
}

// queuePair mirrors the start of struct ibv_qp.
type queuePair struct {
	_      structs.HostLayout
	_      [6]uintptr
	_      uint32
	number uint32 `c:"qp_num"`
}

// srqInitAttr mirrors struct ibv_srq_init_attr.
type srqInitAttr struct {
	_      structs.HostLayout
	_      uintptr
	maxWR  uint32 `c:"attr.max_wr"`
	maxSGE uint32 `c:"attr.max_sge"`
	_      uint32
}

// qpInitAttr mirrors struct ibv_qp_init_attr.
type qpInitAttr struct {
	_         structs.HostLayout
	_         uintptr
	sendCQ    uintptr `c:"send_cq"`
	recvCQ    uintptr `c:"recv_cq"`
	srq       uintptr `c:"srq"`
	maxSendWR uint32  `c:"cap.max_send_wr"`
	maxRecvWR uint32  `c:"cap.max_recv_wr"`
	sendSGE   uint32  `c:"cap.max_send_sge"`
	recvSGE   uint32  `c:"cap.max_recv_sge"`
	maxInline uint32  `c:"cap.max_inline_data"`
	kind      Service `c:"qp_type"`
	_         int32
}

// Path mirrors struct ibv_ah_attr, the address vector of a peer's port.
type Path struct {
	_            structs.HostLayout
	_            [0]uint64
	GID          [16]byte `c:"grh.dgid"`
	FlowLabel    uint32   `c:"grh.flow_label"`
	GIDIndex     uint8    `c:"grh.sgid_index"`
	HopLimit     uint8    `c:"grh.hop_limit"`
	TrafficClass uint8    `c:"grh.traffic_class"`
	_            uint8
	LID          uint16 `c:"dlid"`
	ServiceLevel uint8  `c:"sl"`
	_            uint8
	StaticRate   uint8 `c:"static_rate"` // It is an enum ibv_rate, or 0 for the port's own.
	Global       bool  `c:"is_global"`   // Packets are routed by GID, and not by LID.
	Port         uint8 `c:"port_num"`
}

// qpAttr mirrors struct ibv_qp_attr.
type qpAttr struct {
	_               structs.HostLayout
	state           int32 `c:"qp_state"`
	_               int32
	mtu             int32 `c:"path_mtu"`
	_               uint32
	qkey            uint32 `c:"qkey"`
	recvPSN         uint32 `c:"rq_psn"`
	sendPSN         uint32 `c:"sq_psn"`
	destQPN         uint32 `c:"dest_qp_num"`
	access          Access `c:"qp_access_flags"`
	_               [5]uint32
	path            Path `c:"ah_attr"`
	_               [4]uint64
	partition       uint16 `c:"pkey_index"`
	_               [4]uint8
	maxRdAtomic     uint8 `c:"max_rd_atomic"`
	maxDestRdAtomic uint8 `c:"max_dest_rd_atomic"`
	rnrTimer        uint8 `c:"min_rnr_timer"`
	port            uint8 `c:"port_num"`
	timeout         uint8 `c:"timeout"`
	retries         uint8 `c:"retry_cnt"`
	rnrRetries      uint8 `c:"rnr_retry"`
	_               [2]uint32
}

// SGE mirrors struct ibv_sge, a scatter-gather element in registered memory.
type SGE struct {
	_       structs.HostLayout
	Address uintptr `c:"addr"`
	Len     uint32  `c:"length"`
	Key     uint32  `c:"lkey"`
}

// RecvWR mirrors struct ibv_recv_wr, a receive work request.
type RecvWR struct {
	_      structs.HostLayout
	ID     uint64  `c:"wr_id"`
	Next   uintptr `c:"next"`
	Pieces uintptr `c:"sg_list"`
	Count  int32   `c:"num_sge"`
}

// SendWR mirrors struct ibv_send_wr, a work request for the send queue.
type SendWR struct {
	_         structs.HostLayout
	ID        uint64  `c:"wr_id"`
	Next      uintptr `c:"next"`
	Pieces    uintptr `c:"sg_list"`
	Count     int32   `c:"num_sge"`
	Opcode    int32   `c:"opcode"`
	Flags     uint32  `c:"send_flags"`
	Immediate [4]byte `c:"imm_data"`

	// These fields are the union wr, for an RDMA read, an RDMA write, an atomic operation or a datagram.
	Remote    uint64 `c:"wr.rdma.remote_addr"`
	operand   uint64 `c:"wr.atomic.compare_add"` // Its first half is also wr.rdma.rkey.
	swap      uint64 `c:"wr.atomic.swap"`
	atomicKey uint32 `c:"wr.atomic.rkey"`
	_         uint32

	RemoteSRQ uint32 `c:"qp_type.xrc.remote_srqn"` // Only XRC uses this.
	_         [6]uint64
}

// SetRKey sets the rkey of an RDMA read or write.
func (wr *SendWR) SetRKey(key uint32) { wr.operand = uint64(key) }

// SetDestination addresses a datagram.
func (wr *SendWR) SetDestination(ah AH, qp, queueKey uint32) {
	wr.Remote, wr.operand = uint64(ah.handle), uint64(qp)|uint64(queueKey)<<32
}

// SetAdd makes wr a fetch-and-add.
func (wr *SendWR) SetAdd(key uint32, value uint64) {
	wr.Opcode, wr.atomicKey, wr.operand = opFetchAdd, key, value
}

// SetCompareSwap makes wr a compare-and-swap.
func (wr *SendWR) SetCompareSwap(key uint32, compare, value uint64) {
	wr.Opcode, wr.atomicKey, wr.operand, wr.swap = opCompareSwap, key, compare, value
}

// Completion mirrors struct ibv_wc, a work completion. If the request failed, Len means nothing.
type Completion struct {
	_      structs.HostLayout
	ID     uint64 `c:"wr_id"`
	Status Status `c:"status"`
	_      int32
	Vendor uint32 `c:"vendor_err"`
	Len    uint32 `c:"byte_len"`
	_      uint32
	QP     uint32 `c:"qp_num"`
	_      [4]uint32
}

// asyncEvent mirrors struct ibv_async_event.
type asyncEvent struct {
	_       structs.HostLayout
	element uintptr `c:"element"`
	kind    int32   `c:"event_type"`
}

// These are constants of verbs.h. abi_test.go gives their C names, and checks their values.
const (
	PortActive = 4
	Ethernet   = 2
	RoCEv2     = 2
	NeedsGID   = 1 // This bit of Port.Flags is IBV_QPF_GRH_REQUIRED.

	OpWrite          = 0
	OpWriteImmediate = 1
	OpSend           = 2
	OpSendImmediate  = 3
	OpRead           = 4

	opCompareSwap, opFetchAdd = 5, 6

	Signalled = 2
	Inline    = 8

	transportIB = 0

	stateInit, stateRTR, stateRTS, stateError = 1, 2, 3, 6

	setState = 1

	// These are the attribute masks of ibv_modify_qp, for each type of QP and each state.
	setKey    = setState | 1<<4 | 1<<5
	setInit   = setState | 1<<3 | 1<<4 | 1<<5
	setInitUD = setState | 1<<4 | 1<<5 | 1<<6
	setRTRUC  = setState | 1<<7 | 1<<8 | 1<<12 | 1<<20
	setRTR    = setRTRUC | 1<<15 | 1<<17
	setRTSUC  = setState | 1<<16 // UD uses this too.
	setRTS    = setRTSUC | 1<<9 | 1<<10 | 1<<11 | 1<<13
)

// Service is an enum ibv_qp_type.
type Service int32

// The types of QP are reliable connected, unreliable connected, and unreliable datagram.
const (
	RC Service = iota + 2
	UC
	UD
)

// Access is a set of ibv_access_flags, which say what a memory region or a QP allows.
type Access uint32

// The access flags.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic

	// Relaxed is IBV_ACCESS_RELAXED_ORDERING. It is silently ignored where the kernel does not know it.
	Relaxed Access = 1 << 20
)

// Atomics is an enum ibv_atomic_cap, which says what a device's atomic operations are atomic with.
type Atomics int32

// The levels of atomicity.
const (
	NoAtomics     Atomics = iota
	DeviceAtomics         // IBV_ATOMIC_HCA covers only the same device's operations.
	GlobalAtomics         // IBV_ATOMIC_GLOB also covers those of CPUs and other devices.
)
