package libfabric

import (
	"reflect"
	"testing"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

func TestLayoutsAreTheHeaders(t *testing.T) {
	constants := map[string]uint64{
		"FI_VERSION(1, 9)": version, "FI_MSG": messages, "FI_RECV": receive, "FI_SEND": send, "FI_SOURCE": source,
		"FI_CONTEXT | FI_CONTEXT2": contexts, "FI_EP_RDM": reliableDatagram, "FI_THREAD_DOMAIN": threadDomain,
		"FI_RM_ENABLED": managedResources, "FI_CQ_FORMAT_MSG": formatMessage, "FI_ENABLE": enable,
		"FI_MR_LOCAL": mrLocal, "FI_MR_ENDPOINT": mrEndpoint, "FI_EAGAIN": errAgain, "FI_EAVAIL": errAvailable,

		"FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT": mrModes,
		"offsetof(struct fid_mr, mem_desc)":                                                 descriptorOffset,
	}
	for m, c := range map[method][2]string{
		fiClose:      {"fid, ops", "fi_ops, close"},
		fiBind:       {"fid, ops", "fi_ops, bind"},
		fiControl:    {"fid, ops", "fi_ops, control"},
		fiDomain:     {"fid_fabric, ops", "fi_ops_fabric, domain"},
		fiAVOpen:     {"fid_domain, ops", "fi_ops_domain, av_open"},
		fiCQOpen:     {"fid_domain, ops", "fi_ops_domain, cq_open"},
		fiEndpoint:   {"fid_domain, ops", "fi_ops_domain, endpoint"},
		fiMRReg:      {"fid_domain, mr", "fi_ops_mr, reg"},
		fiAVInsert:   {"fid_av, ops", "fi_ops_av, insert"},
		fiGetName:    {"fid_ep, cm", "fi_ops_cm, getname"},
		fiRecv:       {"fid_ep, msg", "fi_ops_msg, recv"},
		fiSend:       {"fid_ep, msg", "fi_ops_msg, send"},
		fiCQRead:     {"fid_cq, ops", "fi_ops_cq, read"},
		fiCQReadErr:  {"fid_cq, ops", "fi_ops_cq, readerr"},
		fiCQStrError: {"fid_cq, ops", "fi_ops_cq, strerror"},
	} {
		constants["offsetof(struct "+c[0]+") /* "+m.name+" */"] = uint64(m.table)
		constants["offsetof(struct "+c[1]+")"] = uint64(m.entry)
	}
	abitest.Check(t, []string{"rdma/fabric.h", "rdma/fi_cm.h", "rdma/fi_domain.h", "rdma/fi_errno.h"}, []abitest.Struct{
		{Go: reflect.TypeFor[info](), C: "fi_info", Prefix: true},
		{Go: reflect.TypeFor[endpointAttr](), C: "fi_ep_attr", Prefix: true},
		{Go: reflect.TypeFor[domainAttr](), C: "fi_domain_attr", Prefix: true},
		{Go: reflect.TypeFor[fabricAttr](), C: "fi_fabric_attr", Prefix: true},
		{Go: reflect.TypeFor[cqErrEntry](), C: "fi_cq_err_entry", Prefix: true},
		{Go: reflect.TypeFor[cqAttr](), C: "fi_cq_attr"},
		{Go: reflect.TypeFor[avAttr](), C: "fi_av_attr"},
		{Go: reflect.TypeFor[Completion](), C: "fi_cq_msg_entry"},
		{Go: reflect.TypeFor[Context](), C: "fi_context2"},
	}, constants)
}
