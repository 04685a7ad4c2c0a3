package metrics_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/metrics"
)

// A label tells this node from others in the registry.
func ExampleNewCollector() {
	node, err := weft.Open(weft.Config{Transports: []string{"tcp"}})
	if err != nil {
		log.Panic(err)
	}
	defer node.Close()
	registry := prometheus.NewRegistry()
	prometheus.WrapRegistererWith(prometheus.Labels{"node": "storage"}, registry).MustRegister(metrics.NewCollector(node))

	families, err := registry.Gather()
	if err != nil {
		log.Panic(err)
	}
	for _, family := range families {
		if family.GetName() == "weft_endpoints" {
			for _, label := range family.GetMetric()[0].GetLabel() {
				fmt.Printf("%s=%s\n", label.GetName(), label.GetValue())
			}
		}
	}
	// Output:
	// node=storage
	// path=tcp
}
