package rdmacm

import (
	"reflect"
	"testing"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

func TestLayoutsAreTheHeaders(t *testing.T) {
	abitest.Check(t, []string{"rdma/rdma_cma.h"}, []abitest.Struct{
		{Go: reflect.TypeFor[eventChannel](), C: "rdma_event_channel"},
		{Go: reflect.TypeFor[cmID](), C: "rdma_cm_id", Prefix: true},
		{Go: reflect.TypeFor[ConnParam](), C: "rdma_conn_param"},
		{Go: reflect.TypeFor[event](), C: "rdma_cm_event", Prefix: true},
	}, map[string]uint64{
		"RDMA_CM_EVENT_ADDR_RESOLVED": uint64(AddressResolved), "RDMA_CM_EVENT_ROUTE_RESOLVED": uint64(RouteResolved),
		"RDMA_CM_EVENT_CONNECT_REQUEST": uint64(Requested), "RDMA_CM_EVENT_UNREACHABLE": uint64(Unreachable),
		"RDMA_CM_EVENT_REJECTED": uint64(Rejected), "RDMA_CM_EVENT_ESTABLISHED": uint64(Established),
		"RDMA_UDP_QKEY": QueueKey, "RDMA_PS_TCP": spaceTCP, "RDMA_PS_UDP": spaceUDP,
		"RDMA_OPTION_ID": levelID, "RDMA_OPTION_ID_TOS": optionTOS, "RDMA_OPTION_ID_ACK_TIMEOUT": optionAckTimeout,
	})
}
