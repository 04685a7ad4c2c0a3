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
	_          [8]uintptr
	endpoint   uintptr `c:"ep_attr"`
	domainAttr uintptr `c:"domain_attr"`
	fabricAttr uintptr `c:"fabric_attr"`
}

// endpointAttr mirrors the start of struct fi_ep_attr.
type endpointAttr struct {
	_          structs.HostLayout
	kind       int32 `c:"type"`
	_          [2]uint32
	maxMessage uintptr `c:"max_msg_size"`
}

// domainAttr mirrors the start of struct fi_domain_attr.
type domainAttr struct {
	_         structs.HostLayout
	_         uintptr
	name      uintptr `c:"name"`
	threading int32   `c:"threading"`
	_         [2]int32
	resources int32 `c:"resource_mgmt"`
	avType    int32 `c:"av_type"`
	mrMode    int32 `c:"mr_mode"`
}

// fabricAttr mirrors the start of struct fi_fabric_attr.
type fabricAttr struct {
	_        structs.HostLayout
	_        [2]uintptr
	provider uintptr `c:"prov_name"`
}

// cqAttr mirrors struct fi_cq_attr.
type cqAttr struct {
	_      structs.HostLayout
	size   uintptr `c:"size"`
	_      uint64
	format int32 `c:"format"`
	_      [3]int32
	_      uintptr
}

// avAttr mirrors struct fi_av_attr.
type avAttr struct {
	_     structs.HostLayout
	kind  int32 `c:"type"`
	_     int32
	count uintptr `c:"count"`
	_     [4]uintptr
}

// Completion mirrors struct fi_cq_msg_entry, the completion of a send or a receive.
type Completion struct {
	_       structs.HostLayout
	Context uintptr `c:"op_context"`
	_       uint64
	Len     int `c:"len"`
}

// cqErrEntry mirrors struct fi_cq_err_entry, with room for what later versions add.
type cqErrEntry struct {
	_        structs.HostLayout
	_        [7]uintptr
	code     int32   `c:"err"`
	provider int32   `c:"prov_errno"`
	data     uintptr `c:"err_data"`
	_        [4]uintptr
}

// Context mirrors struct fi_context2. The provider owns it while an operation is under way.
type Context struct {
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

	fiDomain     = method{"fi_domain", 24, 8}
	fiAVOpen     = method{"fi_av_open", 24, 8}
	fiCQOpen     = method{"fi_cq_open", 24, 16}
	fiEndpoint   = method{"fi_endpoint", 24, 24}
	fiMRReg      = method{"fi_mr_reg", 32, 8}
	fiAVInsert   = method{"fi_av_insert", 24, 8}
	fiGetName    = method{"fi_getname", 32, 16}
	fiRecv       = method{"fi_recv", 40, 8}
	fiSend       = method{"fi_send", 40, 32}
	fiCQRead     = method{"fi_cq_read", 24, 8}
	fiCQReadErr  = method{"fi_cq_readerr", 24, 24}
	fiCQStrError = method{"fi_cq_strerror", 24, 56}
)

// These are constants of libfabric's headers. abi_test.go gives their C names, and checks their values.
const (
	version = 1<<16 | 9

	messages = 1 << 1
	receive  = 1 << 10
	send     = 1 << 11
	source   = 1 << 57
	contexts = 1<<59 | 1<<52

	reliableDatagram = 3
	threadDomain     = 3
	managedResources = 2
	formatMessage    = 2
	enable           = 6

	mrLocal    = 1 << 2
	mrEndpoint = 1 << 9
	mrModes    = mrLocal | 1<<4 | 1<<5 | 1<<6 | mrEndpoint

	descriptorOffset = 24 // This is the offset of mem_desc in struct fid_mr.

	errAgain     = 11
	errAvailable = 259
)
