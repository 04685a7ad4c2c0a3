package report

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// BannerRule opens a banner, and closes one that no table follows.
var BannerRule = "+" + strings.Repeat("-", bannerWidth+2) + "+\n"

const bannerWidth = 104

// bannerNames maps each test to its name in ucx_perftest's banner, which scripts look for.
var bannerNames = map[string]string{
	"tag_lat": "tag match latency", "tag_bw": "tag match bandwidth",
	"tag_sync_lat": "tag sync match latency", "tag_sync_bw": "tag sync match bandwidth",
	"ucp_put_lat": "put latency", "ucp_put_bw": "put bandwidth", "ucp_get": "get latency / bandwidth / message rate",
	"ucp_add": "atomic add bandwidth / message rate", "ucp_fadd": "atomic fetch-and-add latency / bandwidth / rate",
	"ucp_swap":   "atomic swap latency / bandwidth / rate",
	"ucp_cswap":  "atomic compare-and-swap latency / bandwidth / rate",
	"stream_lat": "stream latency", "stream_bw": "stream bandwidth",
	"ucp_am_lat": "am latency", "ucp_am_bw": "am bandwidth / message rate",
}

// Banner describes a case that has been checked, as ucx_perftest's server does.
func Banner(c perf.Case) string {
	p, _ := c.Plan()
	lines := []string{
		"API:          protocol layer",
		"Test:         " + cmp.Or(bannerNames[p.Test], p.Spec.Summary),
		"Data layout:  (automatic)",
		"Send memory:  " + p.SendMemory,
		"Recv memory:  " + p.RecvMemory,
		fmt.Sprint("Message size: ", p.Size),
		fmt.Sprint("Window size:  ", p.Window),
	}
	if p.Spec.Family == perf.Active {
		lines = append(lines, fmt.Sprint("AM header size: ", p.Header))
	}
	if c.Encrypted {
		lines = append(lines, "Encryption:   AES-128-GCM")
	}
	text := BannerRule
	for _, line := range lines {
		text += fmt.Sprintf("| %-*s |\n", bannerWidth, line)
	}
	return text
}
