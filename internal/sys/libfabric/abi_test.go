package libfabric

import (
	"os"
	"reflect"
	"testing"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

func TestLayoutsAreTheHeaders(t *testing.T) {
	constants := map[string]uint64{
		"FI_VERSION(1, 9)": oldestVersion, "FI_VERSION(1, 20)": dmaBufVersion,
		"FI_RMA": capRMA, "FI_TAGGED": capTagged, "FI_HMEM": capHMEM, "FI_SOURCE": source,
		"FI_LOCAL_COMM": capLocalComm, "FI_REMOTE_COMM": capFarComm, "FI_CONTEXT | FI_CONTEXT2": contexts,
		"FI_COMPLETION": completion, "FI_DELIVERY_COMPLETE": deliveryComplete,
		"FI_EP_RDM": reliableDatagram, "FI_THREAD_SAFE": threadSafe, "FI_RM_ENABLED": managedResources,
		"FI_SOCKADDR": formatSocket, "FI_SOCKADDR_IB": formatSocketIB, "FI_ADDR_STR": formatString,
		"FI_CQ_FORMAT_TAGGED": formatTagged, "FI_ENABLE": enable, "FI_HMEM_CUDA": ifaceCUDA,
		"FI_MR_LOCAL": mrLocal, "FI_MR_VIRT_ADDR": mrVirtual, "FI_MR_ENDPOINT": mrEndpoint, "FI_MR_HMEM": mrHMEM,
		"FI_MR_PROV_KEY": mrProviderKey,
		"FI_EAGAIN":      errAgain, "FI_EAVAIL": errAvailable, "FI_ADDR_UNSPEC": uint64(anyPeer), "FI_OPT_ENDPOINT": 0,
		"FI_ENODATA": errNoData, "FI_READ": uint64(AccessRead), "FI_WRITE": uint64(AccessWrite),
		"FI_RECV": uint64(AccessRecv), "FI_SEND": uint64(AccessSend),
		"FI_REMOTE_READ": uint64(AccessRemoteRead), "FI_REMOTE_WRITE": uint64(AccessRemoteWrite),

		"FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT": mrModes,
	}
	for m, c := range map[method][2]string{
		fiClose:      {"fid, ops", "fi_ops, close"},
		fiBind:       {"fid, ops", "fi_ops, bind"},
		fiControl:    {"fid, ops", "fi_ops, control"},
		fiOpenOps:    {"fid, ops", "fi_ops, ops_open"},
		fiDomain:     {"fid_fabric, ops", "fi_ops_fabric, domain"},
		fiEQOpen:     {"fid_fabric, ops", "fi_ops_fabric, eq_open"},
		fiAVOpen:     {"fid_domain, ops", "fi_ops_domain, av_open"},
		fiCQOpen:     {"fid_domain, ops", "fi_ops_domain, cq_open"},
		fiEndpoint:   {"fid_domain, ops", "fi_ops_domain, endpoint"},
		fiMRRegAttr:  {"fid_domain, mr", "fi_ops_mr, regattr"},
		fiAVInsert:   {"fid_av, ops", "fi_ops_av, insert"},
		fiAVRemove:   {"fid_av, ops", "fi_ops_av, remove"},
		fiCancel:     {"fid_ep, ops", "fi_ops_ep, cancel"},
		fiGetOpt:     {"fid_ep, ops", "fi_ops_ep, getopt"},
		fiSetOpt:     {"fid_ep, ops", "fi_ops_ep, setopt"},
		fiGetName:    {"fid_ep, cm", "fi_ops_cm, getname"},
		fiReadMsg:    {"fid_ep, rma", "fi_ops_rma, readmsg"},
		fiWriteMsg:   {"fid_ep, rma", "fi_ops_rma, writemsg"},
		fiTRecvMsg:   {"fid_ep, tagged", "fi_ops_tagged, recvmsg"},
		fiTSendMsg:   {"fid_ep, tagged", "fi_ops_tagged, sendmsg"},
		fiCQRead:     {"fid_cq, ops", "fi_ops_cq, read"},
		fiCQReadErr:  {"fid_cq, ops", "fi_ops_cq, readerr"},
		fiCQStrError: {"fid_cq, ops", "fi_ops_cq, strerror"},
		fiEQRead:     {"fid_eq, ops", "fi_ops_eq, read"},
		fiEQReadErr:  {"fid_eq, ops", "fi_ops_eq, readerr"},
		fiEQStrError: {"fid_eq, ops", "fi_ops_eq, strerror"},
	} {
		constants["offsetof(struct "+c[0]+") /* "+m.name+" */"] = uint64(m.table)
		constants["offsetof(struct "+c[1]+")"] = uint64(m.entry)
	}
	structs := []abitest.Struct{
		{Go: reflect.TypeFor[info](), C: "fi_info", Prefix: true},
		{Go: reflect.TypeFor[queueAttr](), C: "fi_tx_attr", Prefix: true},
		{Go: reflect.TypeFor[queueAttr](), C: "fi_rx_attr", Prefix: true},
		{Go: reflect.TypeFor[endpointAttr](), C: "fi_ep_attr", Prefix: true},
		{Go: reflect.TypeFor[domainAttr](), C: "fi_domain_attr", Prefix: true},
		{Go: reflect.TypeFor[fabricAttr](), C: "fi_fabric_attr", Prefix: true},
		{Go: reflect.TypeFor[nic](), C: "fid_nic", Prefix: true},
		{Go: reflect.TypeFor[linkAttr](), C: "fi_link_attr", Prefix: true},
		{Go: reflect.TypeFor[mrAttr](), C: "fi_mr_attr", Prefix: true},
		{Go: reflect.TypeFor[cqErrEntry](), C: "fi_cq_err_entry", Prefix: true},
		{Go: reflect.TypeFor[eqErrEntry](), C: "fi_eq_err_entry"},
		{Go: reflect.TypeFor[cqAttr](), C: "fi_cq_attr", Prefix: true},
		{Go: reflect.TypeFor[eqAttr](), C: "fi_eq_attr"},
		{Go: reflect.TypeFor[avAttr](), C: "fi_av_attr"},
		{Go: reflect.TypeFor[memoryRegion](), C: "fid_mr"},
		{Go: reflect.TypeFor[iovec](), C: "iovec"},
		{Go: reflect.TypeFor[taggedMessage](), C: "fi_msg_tagged"},
		{Go: reflect.TypeFor[rmaMessage](), C: "fi_msg_rma"},
		{Go: reflect.TypeFor[rmaPiece](), C: "fi_rma_iov"},
		{Go: reflect.TypeFor[cqEntry](), C: "fi_cq_tagged_entry"},
		{Go: reflect.TypeFor[opContext](), C: "fi_context2"},
	}
	headers := []string{"rdma/fabric.h", "rdma/fi_cm.h", "rdma/fi_errno.h", "rdma/fi_rma.h", "rdma/fi_tagged.h"}
	if os.Getenv("WEFT_TEST_LIBFABRIC_2") != "" { // CPATH then names the headers of version 2.
		headers = append(headers, "rdma/fi_ext.h")
		structs = append(structs, abitest.Struct{Go: reflect.TypeFor[dmaBuf](), C: "fi_mr_dmabuf"})
		constants["FI_MR_DMABUF"] = byDMABuf
		constants["FI_OPT_CUDA_API_PERMITTED"] = cudaAPIPermitted
		constants["-FI_OPT_EFA_EMULATED_READ"] = -efaEmulatedRead
		constants["-FI_OPT_EFA_EMULATED_WRITE"] = -efaEmulatedWrite
	}
	abitest.Check(t, headers, structs, constants)
}
