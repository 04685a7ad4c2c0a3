package results

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/html"
	"pgregory.net/rapid"
)

// node is a part of a page, as a browser would parse it.
type node struct{ *html.Node }

type fataler interface{ Fatal(...any) }

func render(t fataler, d Document) node {
	var text strings.Builder
	if err := d.WriteHTML(&text); err != nil {
		t.Fatal(err)
	}
	for _, sign := range []string{"NaN", "Inf%", "Inf,", "Inf<", "ZgotmplZ", "%!"} {
		if strings.Contains(text.String(), sign) {
			t.Fatal("the page has ", sign)
		}
	}
	root, err := html.Parse(strings.NewReader(text.String()))
	if err != nil {
		t.Fatal(err)
	}
	return node{root}
}

func (n node) attr(name string) string {
	for _, a := range n.Attr {
		if a.Key == name {
			return a.Val
		}
	}
	return ""
}

// all returns the elements with a name or a class.
func (n node) all(name string) (found []node) {
	for d := range n.Descendants() {
		if d.Type == html.ElementNode && (d.Data == name || slices.Contains(strings.Fields(node{d}.attr("class")), name)) {
			found = append(found, node{d})
		}
	}
	return found
}

func (n node) text() string {
	var words []string
	for d := range n.Descendants() {
		if d.Type == html.TextNode {
			words = append(words, strings.Fields(d.Data)...)
		}
	}
	return strings.Join(words, " ")
}

func (n node) has(t *testing.T, name string, want ...string) {
	t.Helper()
	var got []string
	for _, e := range n.all(name) {
		got = append(got, e.text())
	}
	if !slices.Equal(got, want) {
		t.Errorf("the %s elements are\n%q, want\n%q", name, got, want)
	}
}

func pingPong(size int, us float64) Result {
	return Result{
		Test: "tag_lat", Transport: "shm", Protocol: "eager", Size: size, Iterations: 1000, PingPong: true,
		Latency:      Latency{Mean: &us, P50: &us, Max: new(10 * us)},
		Distribution: []Quantile{{0, us / 2}, {50, us}, {100, 10 * us}},
	}
}

func stream(size int, mib float64) Result {
	return Result{Test: "ib_write_bw", Transport: "verbs", Protocol: "RC", Size: size, Iterations: 5000, Bandwidth: &mib}
}

func TestThePageHasTheFiguresThePathAndTheMachine(t *testing.T) {
	_, d := frozen(t)
	page := render(t, d)
	page.has(t, "h1", "3 tests on node-a.example")
	page.has(t, "pre", "weft perf -b 'night run.txt' --save v1.json")
	page.has(t, "tr",
		"size iterations mean µs p50 µs p99 µs p99.9 µs p97.5 µs max µs bandwidth MiB/s bandwidth Gb/s rate "+
			"messages/s protocol",
		"4 KiB 5,000,000,000 12.5 12.1 19.8 31.0 16.5 220 10,000 83.9 160,000 served, staged",
		"size window iterations bandwidth MiB/s bandwidth Gb/s rate messages/s protocol",
		"64 KiB 128 5,000 46,875 393 750,000 RC",
		"size window iterations protocol",
		"0 B interrupted 32 0 eager")
	for _, want := range []string{
		"2026-03-14 09:26 UTC", "The run was interrupted", "Devices mlx5_0 Not on mlx5_1 its port is down",
		"Not over shm the peer is on another host",
		"could not be registered", "the driver cannot export it", "56 cores, 112 hardware threads, 2 NUMA nodes", "512 GiB",
		"firmware 28.39.1002, PCIe 32.0 GT/s x16, NUMA node 0", "mlx5_0 port 1 ACTIVE, InfiniBand, 400 Gb/sec",
		"2 × Example GPU",
	} {
		if !strings.Contains(page.text(), want) {
			t.Errorf("the page lacks %q", want)
		}
	}
}

func TestCurvesShowTheSpreadOfWholeRuns(t *testing.T) {
	cut, cutAlone, gaps := pingPong(8, 0.001), pingPong(4096, 0.002), stream(8, 100)
	cut.Interrupted, cutAlone.Interrupted, gaps.Latency.P50 = true, true, new(0.003)
	fast := pingPong(8, 1)
	fast.Protocol, fast.Bandwidth = "mapped", new(900.0) // not a stream's, so on no chart and in no headline
	page := render(t, Document{Results: []Result{
		pingPong(64, 4), fast, pingPong(8, 9), pingPong(8, 2), cut, cutAlone, gaps, stream(64, 800),
	}})
	page.has(t, "value", "2.00 µs", "800 MiB/s")
	figures := page.all("figure")
	figures[0].has(t, "use", "", "", "8 B: 2.00 µs (1.00 to 9.00 in 3 runs)", "64 B: 4.00 µs",
		"4 KiB: 0.002 µs (interrupted)", "")
	figures[0].has(t, "hollow", "4 KiB: 0.002 µs (interrupted)")
	figures[0].has(t, "li", "tag_lat over shm")
	figures[1].has(t, "li", "ib_write_bw over verbs, RC")
	figures[2].has(t, "li", "8 B", "64 B", "4 KiB")
	page.all("tbody")[0].has(t, "tr",
		"8 B 3 1,000 2.00 2.00 90.0 900 7.55 400.0% eager / mapped", "8 B interrupted – 1,000 0.001 0.001 0.010 – – – eager",
		"64 B – 1,000 4.00 4.00 40.0 – – – eager", "4 KiB interrupted – 1,000 0.002 0.002 0.020 – – – eager")
}

func TestNoSeriesIsLostAmongMany(t *testing.T) {
	var sweeps, singles Document
	for i := range 20 {
		for size := 1; size <= 1<<22; size *= 2 {
			r := stream(size, 1)
			r.Label = fmt.Sprint("case ", i)
			sweeps.Results = append(sweeps.Results, r)
			if size == 1 {
				singles.Results = append(singles.Results, r)
			}
		}
	}
	page := render(t, sweeps)
	if len(page.all("figure")) != 4 || len(page.all("li")) != 20 || len(page.all("td")) != 20*23*4 {
		t.Errorf("%d charts, %d curves and %d cells", len(page.all("figure")), len(page.all("li")), len(page.all("td")))
	}
	if page := render(t, singles); len(page.all("figure")) != 1 || len(page.all("bar")) != 20 {
		t.Errorf("%d charts and %d bars", len(page.all("figure")), len(page.all("bar")))
	}
}

func TestAPathSaysWhereEachFactHolds(t *testing.T) {
	var d Document
	for _, label := range []string{"a", "b"} {
		for _, size := range []int{1, 2, 4, 8} {
			r := pingPong(size, 1)
			r.Label, r.Rails = label, []Rail{{Name: "x"}}
			if size == 4 {
				r.Protocol = "rendezvous"
			}
			if label == "b" && size > 1 {
				r.Copied = "it must"
			}
			d.Results = append(d.Results, r)
		}
	}
	render(t, d).has(t, "dd", "eager 1 B to 2 B, 8 B", "rendezvous 4 B", "x", "it must 2 B to 8 B in b: tag_lat over shm")
	d.Results = append(d.Results, Result{Test: "ucp_get", Transport: "shm"})
	render(t, d).has(t, "dd", "eager 1 B to 2 B, 8 B in tag_lat", "rendezvous 4 B in tag_lat", "x tag_lat",
		"it must 2 B to 8 B in b: tag_lat over shm")
}

// fill sets every string in v.
func fill(v reflect.Value, text string) {
	switch v.Kind() {
	case reflect.String:
		if v.Len() > 0 {
			v.SetString(v.String() + text)
		}
	case reflect.Pointer:
		fill(v.Elem(), text)
	case reflect.Slice:
		for i := range v.Len() {
			fill(v.Index(i), text)
		}
	case reflect.Struct:
		for _, field := range v.Fields() {
			fill(field, text)
		}
	default:
	}
}

func TestHostileTextStaysText(t *testing.T) {
	const hostile = `"'></title></text></svg></style></pre><script>alert(1)</script>` +
		`<img src=x onerror=alert(1)><!--{{.}}&lt;`
	// markup is the page without its text.
	markup := func(suffix string) (page node, tags []string) {
		_, d := frozen(t)
		d.Config.Spawn = false
		d.Results = append(d.Results, pingPong(8, 1), pingPong(16, 2), stream(8, 1))
		fill(reflect.ValueOf(&d), suffix)
		page = render(t, d)
		for n := range page.Descendants() {
			if n.Type != html.TextNode {
				tags = append(tags, fmt.Sprint(n.Data, n.Attr))
			}
		}
		return page, tags
	}
	_, want := markup("harmless")
	page, got := markup(hostile + "\u202e")
	if !slices.Equal(got, want) || strings.Contains(page.text(), "\u202e") {
		t.Errorf("text changed the markup from\n%v to\n%v", want, got)
	}
	for _, name := range []string{"title", "h1", "li", "bar", "dd"} {
		if text := page.all(name)[0].text(); !strings.Contains(text, hostile+`\u202e`) {
			t.Errorf("the first %s has only %q", name, text)
		}
	}
}

func TestThePageNeedsNothingElse(t *testing.T) {
	_, d := frozen(t)
	page := render(t, d)
	for n := range page.Descendants() {
		if link := (node{n}).attr("href"); n.Data == "script" || (node{n}).attr("src") != "" || link != "" && link[0] != '#' {
			t.Errorf("the page has %s %v", n.Data, n.Attr)
		}
	}
	style := page.all("style")[0].text()
	if !strings.Contains(style, "@media print") || strings.Contains(style, "url(") || strings.Contains(style, "@import") {
		t.Errorf("the style is %s", style)
	}
}

func TestAnyFiguresAreDrawnInsideTheirCharts(t *testing.T) {
	value := rapid.OneOf(rapid.Float64Range(1e-4, 1e12),
		rapid.SampledFrom([]float64{0, 1, 1, 1000, math.NaN(), math.Inf(1), -1}))
	result := rapid.Custom(func(t *rapid.T) Result {
		r := Result{
			Test:        rapid.SampledFrom([]string{"a", "b"}).Draw(t, "test"),
			Size:        rapid.SampledFrom([]int{0, 1, 3, 1 << 30}).Draw(t, "size"),
			Interrupted: rapid.Bool().Draw(t, "interrupted"), Seconds: value.Draw(t, "seconds"),
			Slices: rapid.SliceOfN(value, 0, 5).Draw(t, "slices"),
			Distribution: Quantiles(func(float64) float64 { return value.Draw(t, "us") },
				rapid.Int64Range(0, 2000).Draw(t, "samples")),
		}
		r.PingPong = r.Test == "a"
		for _, figure := range r.figures() {
			*figure = rapid.Ptr(value, true).Draw(t, "figure")
		}
		return r
	})
	rapid.Check(t, func(t *rapid.T) {
		page := render(t, Document{Results: rapid.SliceOfN(result, 0, 8).Draw(t, "results")})
		for n := range page.Descendants() {
			for _, a := range n.Attr {
				var percent float64
				if _, err := fmt.Sscanf(a.Val, "%g%%", &percent); err == nil && !(percent >= 0 && percent <= 100) {
					t.Fatalf("a %s has %s=%s", n.Data, a.Key, a.Val)
				}
			}
		}
	})
}
