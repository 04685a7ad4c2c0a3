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
			"parallel slow_factor min_bandwidth_mib_s max_latency_us max_p99_us",
		"findings.":         "kind ranks hosts direction metric factor message",
		"groups.":           "transport scope pairs reference_latency_us reference_bandwidth_mib_s",
		"ranks.":            "rank host status reason gpu.index gpu.name gpu.pci_address",
		"pairs.":            "from to transport bandwidth_mib_s status reason measurements",
		"pairs.latency_us.": "mean p50 p99 p999 max",
	} {
		for name := range strings.FieldsSeq(names) {
			if !slices.Contains(have, prefix+name) {
				t.Errorf("%s is gone", prefix+name)
			}
		}
	}
}
