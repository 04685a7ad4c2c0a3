package mesh

import (
	"reflect"
	"slices"
	"strings"
	"testing"
)

// fieldsOf adds the path of every JSON field in t.
func fieldsOf(paths []string, prefix string, t reflect.Type) []string {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return paths
	}
	for _, f := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
			paths = fieldsOf(append(paths, prefix+name), prefix+name+".", f.Type)
		}
	}
	return paths
}

func TestTheReportKeepsItsFields(t *testing.T) {
	have := fieldsOf(nil, "", reflect.TypeFor[Report]())
	for prefix, names := range map[string]string{
		"": "format_version time seconds machine healthy interrupted notes",
		"config.": "weft_version command launcher latency_size bandwidth_size send_memory recv_memory duration_s timeout_s " +
			"parallel slow_factor min_bandwidth_mib_s max_latency_us max_p99_us " +
			"pattern by senders network_slow_factor expected_transport min_bandwidth min_bandwidth_percent",
		"findings.": "kind ranks hosts devices direction metric factor message",
		"groups.":   "transport scope shared port_rate_gbit_s pairs reference_latency_us reference_bandwidth_mib_s",
		"ranks.":    "rank host status reason gpu.index gpu.name gpu.pci_address",
		"pairs.": "from to transport bandwidth_mib_s status reason measurements " +
			"from_host to_host from_device to_device from_ports to_ports port_rate_gbit_s one_way_mib_s",
		"pairs.latency_us.": "mean p50 p99 p999 max",
		"counters.":         "host device port counter kind by",
		"hosts.":            "name ranks inspected",
		"hosts.ports.":      "device model link_layer state physical_state rate_gbit_s configured worsened",
		"cards.":            "rank host device rail rate_gbit_s status sends_mib_s receives_mib_s",
		"incasts.":          "to to_host to_device senders total_mib_s slowest_mib_s fastest_mib_s alone_mib_s status",
	} {
		for name := range strings.FieldsSeq(names) {
			if !slices.Contains(have, prefix+name) {
				t.Errorf("%s is gone", prefix+name)
			}
		}
	}
}
