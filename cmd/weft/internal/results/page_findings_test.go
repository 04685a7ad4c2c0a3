package results

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
)

func TestThePageNamesMissedFloorsAndRisenCounters(t *testing.T) {
	slow := stream(16, 1)
	slow.Missed = []string{"<b>too slow\x1b"}
	d := Document{Results: []Result{stream(8, 1), slow}}
	if page := render(t, Document{Results: d.Results[:1]}); len(page.all("misses"))+len(page.all("rises")) > 0 {
		t.Errorf("the page of a clean run says %s", page.text())
	}
	d.Missed = []string{"gpu: not measured"}
	d.Counters = []counters.Rise{{Host: "<i>", Device: "mlx5_0", Port: 1, Counter: "x\a", Kind: counters.Errors, By: 3}}
	page := render(t, d)
	page.all("misses")[0].has(t, "li", `ib_write_bw at 16 B over verbs: <b>too slow\x1b`, "gpu: not measured")
	page.all("rises")[0].has(t, "li", `<i> mlx5_0:1 x\a rose by 3 (errors)`)
	if rows := page.all("missed"); len(rows) != 1 || !strings.HasPrefix(rows[0].text(), "16 B missed") {
		t.Errorf("%d rows are marked", len(rows))
	}
}

func TestThePageShowsBandwidthsInItsUnit(t *testing.T) {
	fast := stream(16, 100*quantity.Gigabits.MiBs)
	fast.PeakBandwidth, fast.CPUUse = new(120*quantity.Gigabits.MiBs), &CPUUse{Client: 98, Server: new(4.0)}
	page := render(t, Document{Results: []Result{stream(8, 50*quantity.Gigabits.MiBs), fast}, Unit: quantity.Gigabits})
	page.has(t, "value", "100 Gb/s")
	page.has(t, "axis", "Gb/s", "message size")
	page.has(t, "tr",
		"size iterations bandwidth Gb/s bandwidth MiB/s peak Gb/s client % CPU server % CPU protocol",
		"8 B 5,000 50.0 5,960 – – – RC", "16 B 5,000 100 11,921 120 98.0 4.00 RC")
	if text := page.all("headlines")[0].text(); !strings.Contains(text, "11,921 MiB/s · peak 120 Gb/s") {
		t.Errorf("the headline is %q", text)
	}
}
