package libfabric

import "structs"

// These are libfabric's structures, or as much of their start as Weft reads. Each tag
// names the C field, and a test holds the offsets against the installed headers.

// info mirrors the start of struct fi_info.
type info struct {
	_          structs.HostLayout
	next       uintptr `c:"next"`
	caps       uint64  `c:"caps"`
	mode       uint64  `c:"mode"`
	format     uint32  `c:"addr_format"`
	_          [5]uintptr
	tx         uintptr `c:"tx_attr"`
	rx         uintptr `c:"rx_attr"`
	endpoint   uintptr `c:"ep_attr"`
	domainAttr uintptr `c:"domain_attr"`
	fabricAttr uintptr `c:"fabric_attr"`
	nic        uintptr `c:"nic"`
}

// queueAttr mirrors the start of struct fi_tx_attr, and of struct fi_rx_attr.
type queueAttr struct {
	_       structs.HostLayout
	caps    uint64 `c:"caps"`
	_       uint64
	opFlags uint64 `c:"op_flags"`
	_       [3]uint64
	size    uintptr `c:"size"`
}

// endpointAttr mirrors the start of struct fi_ep_attr.
type endpointAttr struct {
	_               structs.HostLayout
	kind            int32   `c:"type"`
	protocol        uint32  `c:"protocol"`
	protocolVersion uint32  `c:"protocol_version"`
	maxMessage      uintptr `c:"max_msg_size"`
}

// domainAttr mirrors the start of struct fi_domain_attr.
type domainAttr struct {
	_         structs.HostLayout
	_         uintptr
	name      uintptr `c:"name"`
	threading int32   `c:"threading"`
	_         [2]int32
	resources int32   `c:"resource_mgmt"`
	avType    int32   `c:"av_type"`
	mrMode    int32   `c:"mr_mode"`
	keySize   uintptr `c:"mr_key_size"`
}

// fabricAttr mirrors the start of struct fi_fabric_attr.
type fabricAttr struct {
	_        structs.HostLayout
	_        uintptr
	name     uintptr `c:"name"`
	provider uintptr `c:"prov_name"`
	version  uint32  `c:"prov_version"`
}

// nic mirrors the start of struct fid_nic.
type nic struct {
	_    structs.HostLayout
	_    [5]uintptr
	link uintptr `c:"link_attr"`
}

// linkAttr mirrors the start of struct fi_link_attr.
type linkAttr struct {
	_     structs.HostLayout
	_     [2]uintptr
	speed uintptr `c:"speed"`
}

// cqAttr mirrors struct fi_cq_attr, with room for what later versions add.
type cqAttr struct {
	_      structs.HostLayout
	size   uintptr `c:"size"`
	_      uint64
	format int32 `c:"format"`
	_      [3]int32
	_      [8]uintptr
}

// eqAttr mirrors struct fi_eq_attr.
type eqAttr struct {
	_    structs.HostLayout
	size uintptr `c:"size"`
	_    [3]uintptr
}

// avAttr mirrors struct fi_av_attr.
type avAttr struct {
	_     structs.HostLayout
	kind  int32 `c:"type"`
	_     int32
	count uintptr `c:"count"`
	_     [4]uintptr
}

// mrAttr mirrors struct fi_mr_attr, with room for what later versions add.
type mrAttr struct {
	_      structs.HostLayout
	memory uintptr `c:"mr_iov"` // With FI_MR_DMABUF it points to a dmaBuf.
	count  uintptr `c:"iov_count"`
	access uint64  `c:"access"`
	_      uint64
	key    uint64 `c:"requested_key"`
	_      [3]uintptr
	iface  int32  `c:"iface"`
	device uint64 `c:"device"`
	_      [6]uintptr
}

// dmaBuf mirrors struct fi_mr_dmabuf, which libfabric has from version 1.20 on.
type dmaBuf struct {
	_      structs.HostLayout
	fd     int32   `c:"fd"`
	offset uint64  `c:"offset"`
	size   uintptr `c:"len"`
	base   uintptr `c:"base_addr"`
}

// memoryRegion mirrors struct fid_mr.
type memoryRegion struct {
	_          structs.HostLayout
	_          [3]uintptr
	descriptor Descriptor `c:"mem_desc"`
	key        uint64     `c:"key"`
}

// iovec mirrors struct iovec.
type iovec struct {
	_       structs.HostLayout
	address uintptr `c:"iov_base"`
	size    uintptr `c:"iov_len"`
}

// taggedMessage mirrors struct fi_msg_tagged.
type taggedMessage struct {
	_           structs.HostLayout
	pieces      uintptr `c:"msg_iov"`
	descriptors uintptr `c:"desc"`
	count       uintptr `c:"iov_count"`
	peer        Address `c:"addr"`
	tag         uint64  `c:"tag"`
	ignore      uint64  `c:"ignore"`
	context     uintptr `c:"context"`
	_           uint64
}

// rmaMessage mirrors struct fi_msg_rma.
type rmaMessage struct {
	_           structs.HostLayout
	pieces      uintptr `c:"msg_iov"`
	descriptors uintptr `c:"desc"`
	count       uintptr `c:"iov_count"`
	peer        Address `c:"addr"`
	remote      uintptr `c:"rma_iov"`
	remoteCount uintptr `c:"rma_iov_count"`
	context     uintptr `c:"context"`
	_           uint64
}

// rmaPiece mirrors struct fi_rma_iov.
type rmaPiece struct {
	_       structs.HostLayout
	address uint64  `c:"addr"`
	size    uintptr `c:"len"`
	key     uint64  `c:"key"`
}

// cqEntry mirrors struct fi_cq_tagged_entry.
type cqEntry struct {
	_       structs.HostLayout
	context uintptr `c:"op_context"`
	_       uint64
	size    int `c:"len"`
	_       [2]uintptr
	tag     uint64 `c:"tag"`
}

// cqErrEntry mirrors struct fi_cq_err_entry, with room for what later versions add.
type cqErrEntry struct {
	_        structs.HostLayout
	context  uintptr `c:"op_context"`
	_        [6]uintptr
	code     int32   `c:"err"`
	provider int32   `c:"prov_errno"`
	data     uintptr `c:"err_data"`
	_        [4]uintptr
}

// eqErrEntry mirrors struct fi_eq_err_entry.
type eqErrEntry struct {
	_        structs.HostLayout
	_        [3]uintptr
	code     int32   `c:"err"`
	provider int32   `c:"prov_errno"`
	data     uintptr `c:"err_data"`
	_        uintptr
}

// opContext mirrors struct fi_context2. The provider owns it while an operation is under way.
type opContext struct {
	_ structs.HostLayout
	_ [8]uintptr
}

// method locates a function that libfabric's headers call inline. table is the offset of the pointer to a
// function table in the object, and entry is the function's offset in that table.
type method struct {
	name         string
	table, entry uintptr
}

var (
	fiClose   = method{"fi_close", 16, 8}
	fiBind    = method{"fi_bind", 16, 16}
	fiControl = method{"fi_control", 16, 24}
	fiOpenOps = method{"fi_open_ops", 16, 32}

	fiDomain     = method{"fi_domain", 24, 8}
	fiEQOpen     = method{"fi_eq_open", 24, 24}
	fiAVOpen     = method{"fi_av_open", 24, 8}
	fiCQOpen     = method{"fi_cq_open", 24, 16}
	fiEndpoint   = method{"fi_endpoint", 24, 24}
	fiMRRegAttr  = method{"fi_mr_regattr", 32, 24}
	fiAVInsert   = method{"fi_av_insert", 24, 8}
	fiAVRemove   = method{"fi_av_remove", 24, 32}
	fiCancel     = method{"fi_cancel", 24, 8}
	fiGetOpt     = method{"fi_getopt", 24, 16}
	fiSetOpt     = method{"fi_setopt", 24, 24}
	fiGetName    = method{"fi_getname", 32, 16}
	fiReadMsg    = method{"fi_readmsg", 48, 24}
	fiWriteMsg   = method{"fi_writemsg", 48, 48}
	fiTRecvMsg   = method{"fi_trecvmsg", 56, 24}
	fiTSendMsg   = method{"fi_tsendmsg", 56, 48}
	fiCQRead     = method{"fi_cq_read", 24, 8}
	fiCQReadErr  = method{"fi_cq_readerr", 24, 24}
	fiCQStrError = method{"fi_cq_strerror", 24, 56}
	fiEQRead     = method{"fi_eq_read", 24, 8}
	fiEQReadErr  = method{"fi_eq_readerr", 24, 16}
	fiEQStrError = method{"fi_eq_strerror", 24, 40}
)

// These are constants of libfabric's headers. abi_test.go gives their C names, and checks their values.
const (
	// Weft asks for the library's own version of the API, within these bounds.
	oldestVersion = 1<<16 | 9
	dmaBufVersion = 1<<16 | 20

	capRMA       = 1 << 2
	capTagged    = 1 << 3
	capHMEM      = 1 << 47
	capLocalComm = 1 << 51
	capFarComm   = 1 << 52
	source       = 1 << 57
	contexts     = 1<<59 | 1<<52

	completion       = 1 << 24
	deliveryComplete = 1 << 28
	byDMABuf         = 1 << 40

	reliableDatagram = 3
	threadSafe       = 1
	managedResources = 2
	formatTagged     = 4
	formatSocket     = 1
	formatSocketIB   = 4
	formatString     = 9
	enable           = 6
	ifaceCUDA        = 1

	mrLocal       = 1 << 2
	mrVirtual     = 1 << 4
	mrProviderKey = 1 << 6
	mrEndpoint    = 1 << 9
	mrHMEM        = 1 << 10
	mrModes       = mrLocal | mrVirtual | 1<<5 | mrProviderKey | mrEndpoint

	cudaAPIPermitted = 10
	efaEmulatedRead  = -0xefa<<16 + 1
	efaEmulatedWrite = efaEmulatedRead + 1

	errAgain     = 11
	errNoData    = 61
	errAvailable = 259
)

// Access is a set of the ways in which a registration may be used.
type Access uint64

// The ways. AccessRead is for the destination of this side's read, and AccessWrite for the source of its write.
const (
	AccessRead Access = 1 << (8 + iota)
	AccessWrite
	AccessRecv
	AccessSend
	AccessRemoteRead
	AccessRemoteWrite
)
