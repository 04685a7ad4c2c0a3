package ibverbs

import (
	"reflect"
	"testing"
	"unsafe"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

// Debian's headers predate EFA's writes, and mlx5's Data Direct, so those constants are not checked.
func TestExtendedLayoutsAreTheHeaders(t *testing.T) {
	constants := map[string]uint64{
		"sizeof(struct ibv_qp)": queuePairSize, "sizeof(struct ibv_context)": contextSize,
		"offsetof(struct ibv_context, abi_compat)": contextSize - 8,

		"IBV_QPT_DRIVER": uint64(SRD), "IBV_ACCESS_ON_DEMAND": uint64(OnDemand),
		"IBV_LINK_LAYER_INFINIBAND": InfiniBand,

		"IBV_CQ_INIT_ATTR_MASK_FLAGS": cqHasFlags, "IBV_CREATE_CQ_ATTR_SINGLE_THREADED": cqSingleThreaded,
		"IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM": cqWithLengthAndQP,

		"IBV_QP_INIT_ATTR_PD": qpHasPD, "IBV_QP_INIT_ATTR_SEND_OPS_FLAGS": qpHasSendOps,
		"IBV_QP_EX_WITH_RDMA_WRITE": withWrite, "IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM": withWriteImmediate,
		"IBV_QP_EX_WITH_SEND": withSend, "IBV_QP_EX_WITH_SEND_WITH_IMM": withSendImmediate,
		"IBV_QP_EX_WITH_RDMA_READ": withRead,

		"IBV_QPT_XRC_SEND": uint64(XRC), "IBV_QPT_XRC_RECV": uint64(xrcTarget), "IBV_QP_INIT_ATTR_XRCD": qpHasXRCD,
		"IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS": xrcdHasAll, "IBV_SRQT_XRC": srqOfXRC,
		"IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ": srqHasAll,

		"EFADV_QP_DRIVER_TYPE_SRD": efaSRD, "EFADV_DEVICE_ATTR_CAPS_RDMA_READ": efaReads,
		"offsetof(struct efadv_qp_init_attr, driver_qp_type)": uint64(unsafe.Offsetof(efaQPInitAttr{}.driverType)),
	}
	var ops extendedOps
	for name, offset := range map[string]uintptr{
		"alloc_null_mr": unsafe.Offsetof(ops.allocNullMR), "alloc_parent_domain": unsafe.Offsetof(ops.allocParentDomain),
		"dealloc_td": unsafe.Offsetof(ops.deallocTD), "alloc_td": unsafe.Offsetof(ops.allocTD),
		"create_cq_ex": unsafe.Offsetof(ops.createCQEx), "sz": unsafe.Offsetof(ops.size),
		"create_qp_ex": unsafe.Offsetof(ops.createQPEx), "get_srq_num": unsafe.Offsetof(ops.getSRQNumber),
		"create_srq_ex": unsafe.Offsetof(ops.createSRQEx), "open_xrcd": unsafe.Offsetof(ops.openXRCD),
		"close_xrcd": unsafe.Offsetof(ops.closeXRCD),
	} {
		before := "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, " + name + ")"
		constants[before] = uint64(unsafe.Sizeof(ops) - offset)
	}
	abitest.Check(t, []string{"infiniband/verbs.h", "infiniband/efadv.h"}, []abitest.Struct{
		{Go: reflect.TypeFor[parentDomainInitAttr](), C: "ibv_parent_domain_init_attr"},
		{Go: reflect.TypeFor[cqInitAttrEx](), C: "ibv_cq_init_attr_ex"},
		{Go: reflect.TypeFor[qpInitAttrEx](), C: "ibv_qp_init_attr_ex"},
		{Go: reflect.TypeFor[xrcdInitAttr](), C: "ibv_xrcd_init_attr"},
		{Go: reflect.TypeFor[srqInitAttrEx](), C: "ibv_srq_init_attr_ex"},
		{Go: reflect.TypeFor[queuePairEx](), C: "ibv_qp_ex", Prefix: true},
		{Go: reflect.TypeFor[efaDeviceAttr](), C: "efadv_device_attr", Prefix: true},
	}, constants)
}
