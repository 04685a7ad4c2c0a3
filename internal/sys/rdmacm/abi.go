package rdmacm

import (
	"structs"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// These are librdmacm's structures, or as much of their start as Weft reads. Each tag
// names the C field, and a test holds the offsets against the installed header.

// eventChannel mirrors struct rdma_event_channel.
type eventChannel struct {
	_  structs.HostLayout
	fd int32 `c:"fd"`
}

// cmID mirrors the start of struct rdma_cm_id.
type cmID struct {
	_       structs.HostLayout
	context uintptr `c:"verbs"`
	_       [2]uintptr
	qp      uintptr `c:"qp"`
	_       [2][128]byte
	gid     [16]byte `c:"route.addr.addr.ibaddr.sgid"`
	_       [5]uint64
	_       int32
	port    uint8 `c:"port_num"`
}

// ConnParam mirrors struct rdma_conn_param, which holds what one side asks of a connection.
type ConnParam struct {
	_          structs.HostLayout
	_          uintptr
	_          uint8
	ReadsIn    uint8 `c:"responder_resources"`
	ReadsOut   uint8 `c:"initiator_depth"`
	_          uint8
	Retries    uint8 `c:"retry_count"`
	RNRRetries uint8 `c:"rnr_retry_count"`
	_          uint8
	QP         uint32 `c:"qp_num"` // Only UD uses this.
}

// event mirrors the start of struct rdma_cm_event.
type event struct {
	_        structs.HostLayout
	id       uintptr `c:"id"`
	_        uintptr
	kind     Kind  `c:"event"`
	status   int32 `c:"status"`
	_        uintptr
	_        [2]uint8
	readsOut uint8        `c:"param.conn.initiator_depth"`
	path     ibverbs.Path `c:"param.ud.ah_attr"`
	qp       uint32       `c:"param.ud.qp_num"`
}

// Kind is an enum rdma_cm_event_type.
type Kind int32

// The kinds that Weft acts on.
const (
	AddressResolved Kind = 0
	RouteResolved   Kind = 2
	Requested       Kind = 4
	Unreachable     Kind = 7
	Rejected        Kind = 8
	Established     Kind = 9
)

// QueueKey is RDMA_UDP_QKEY, the Q_Key of every UD queue pair that the library creates.
const QueueKey = 0x01234567

const (
	spaceTCP, spaceUDP = 0x106, 0x111

	levelID                     = 0
	optionTOS, optionAckTimeout = 0, 3
)
