package ibverbs

import (
	"reflect"
	"testing"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

func TestLayoutsAreTheHeaders(t *testing.T) {
	const (
		initMask = "IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT"
		rtrMask  = "IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN"
		rtsMask  = "IBV_QP_STATE | IBV_QP_SQ_PSN"
	)
	gap := func(a, b string) string {
		return "offsetof(struct ibv_send_wr, " + a + ") - offsetof(struct ibv_send_wr, " + b + ")"
	}
	abitest.Check(t, []string{"infiniband/verbs.h"}, []abitest.Struct{
		{Go: reflect.TypeFor[device](), C: "ibv_device", Prefix: true},
		{Go: reflect.TypeFor[context](), C: "ibv_context", Prefix: true},
		{Go: reflect.TypeFor[memoryRegion](), C: "ibv_mr", Prefix: true},
		{Go: reflect.TypeFor[compChannel](), C: "ibv_comp_channel", Prefix: true},
		{Go: reflect.TypeFor[queuePair](), C: "ibv_qp", Prefix: true},
		// The exported ibv_query_port fills only the fields of the first version.
		{Go: reflect.TypeFor[Port](), C: "ibv_port_attr", Prefix: true},
		{Go: reflect.TypeFor[deviceAttr](), C: "ibv_device_attr"},
		{Go: reflect.TypeFor[GID](), C: "ibv_gid_entry"},
		{Go: reflect.TypeFor[srqInitAttr](), C: "ibv_srq_init_attr"},
		{Go: reflect.TypeFor[qpInitAttr](), C: "ibv_qp_init_attr"},
		{Go: reflect.TypeFor[qpAttr](), C: "ibv_qp_attr"},
		{Go: reflect.TypeFor[Path](), C: "ibv_ah_attr"},
		{Go: reflect.TypeFor[SGE](), C: "ibv_sge"},
		{Go: reflect.TypeFor[RecvWR](), C: "ibv_recv_wr"},
		{Go: reflect.TypeFor[SendWR](), C: "ibv_send_wr"},
		{Go: reflect.TypeFor[Completion](), C: "ibv_wc"},
		{Go: reflect.TypeFor[asyncEvent](), C: "ibv_async_event"},
	}, map[string]uint64{
		"IBV_PORT_ACTIVE": PortActive, "IBV_LINK_LAYER_ETHERNET": Ethernet, "IBV_GID_TYPE_ROCE_V2": RoCEv2,
		"IBV_QPF_GRH_REQUIRED": NeedsGID, "IBV_TRANSPORT_IB": transportIB, "sizeof(struct ibv_grh)": RouteHeader,
		"IBV_QPT_RC": uint64(RC), "IBV_QPT_UC": uint64(UC), "IBV_QPT_UD": uint64(UD),

		"IBV_WR_SEND": OpSend, "IBV_WR_SEND_WITH_IMM": OpSendImmediate, "IBV_WR_RDMA_READ": OpRead,
		"IBV_WR_RDMA_WRITE": OpWrite, "IBV_WR_RDMA_WRITE_WITH_IMM": OpWriteImmediate,
		"IBV_WR_ATOMIC_CMP_AND_SWP": opCompareSwap, "IBV_WR_ATOMIC_FETCH_AND_ADD": opFetchAdd,
		"IBV_SEND_SIGNALED": Signalled, "IBV_SEND_INLINE": Inline,

		gap("wr.ud.ah", "wr.rdma.remote_addr"):              0,
		gap("wr.ud.remote_qpn", "wr.rdma.rkey"):             0,
		gap("wr.ud.remote_qkey", "wr.rdma.rkey"):            4,
		gap("wr.rdma.rkey", "wr.atomic.compare_add"):        0,
		gap("wr.rdma.remote_addr", "wr.atomic.remote_addr"): 0,

		"IBV_ACCESS_LOCAL_WRITE": uint64(LocalWrite), "IBV_ACCESS_REMOTE_WRITE": uint64(RemoteWrite),
		"IBV_ACCESS_REMOTE_READ": uint64(RemoteRead), "IBV_ACCESS_REMOTE_ATOMIC": uint64(RemoteAtomic),
		"IBV_ACCESS_RELAXED_ORDERING": uint64(Relaxed), "IBV_ATOMIC_NONE": uint64(NoAtomics),
		"IBV_ATOMIC_HCA": uint64(DeviceAtomics), "IBV_ATOMIC_GLOB": uint64(GlobalAtomics),

		"IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateRTR, "IBV_QPS_RTS": stateRTS, "IBV_QPS_ERR": stateError,

		initMask:                            setKey,
		initMask + " | IBV_QP_ACCESS_FLAGS": setInit,
		initMask + " | IBV_QP_QKEY":         setInitUD,
		rtrMask:                             setRTRUC,
		rtrMask + " | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_DEST_RD_ATOMIC": setRTR,
		rtsMask: setRTSUC,
		rtsMask + " | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC": setRTS,

		"IBV_EVENT_CQ_ERR": uint64(CQError), "IBV_EVENT_QP_FATAL": uint64(QPFatal),
		"IBV_EVENT_QP_REQ_ERR": uint64(QPBadRequest), "IBV_EVENT_QP_ACCESS_ERR": uint64(QPAccessError),
		"IBV_EVENT_DEVICE_FATAL": uint64(DeviceFatal), "IBV_EVENT_PORT_ERR": uint64(PortDown),
		"IBV_EVENT_PORT_ACTIVE": uint64(PortUp), "IBV_EVENT_LID_CHANGE": uint64(lidChange),
		"IBV_EVENT_PKEY_CHANGE": uint64(partitionChange), "IBV_EVENT_GID_CHANGE": uint64(GIDChange),
		"IBV_EVENT_SRQ_ERR": uint64(SRQError), "IBV_EVENT_QP_LAST_WQE_REACHED": uint64(LastReceive),

		"IBV_WC_LOC_LEN_ERR": uint64(TooLong), "IBV_WC_LOC_QP_OP_ERR": uint64(Inconsistent), "IBV_WC_LOC_PROT_ERR": 4,
		"IBV_WC_WR_FLUSH_ERR": 5, "IBV_WC_BAD_RESP_ERR": 7, "IBV_WC_REM_INV_REQ_ERR": uint64(Invalid),
		"IBV_WC_REM_ACCESS_ERR": uint64(AccessRefused), "IBV_WC_REM_OP_ERR": 11,
		"IBV_WC_RETRY_EXC_ERR": uint64(Unanswered), "IBV_WC_RNR_RETRY_EXC_ERR": 13,
		"IBV_WC_FATAL_ERR": 19, "IBV_WC_RESP_TIMEOUT_ERR": 20,
	})
}
