package results

import "github.com/weftcomm/weft/cmd/weft/internal/quantity"

// Metric is one of the figures of a Result.
type Metric struct {
	Name  string // Its name on a command line.
	Title string
	Unit  string
	Of    func(Result) *float64

	// Speed says that a higher value is better. Sliced says that the figure is proportional to the rate or to
	// its inverse, so that Result.Slices shows how it varied.
	Speed, Sliced bool
}

// The metrics.
var (
	Mean = Metric{"mean", "mean latency", "µs",
		func(r Result) *float64 { return r.Latency.Mean }, false, true}
	P50 = Metric{"p50", "median latency", "µs",
		func(r Result) *float64 { return r.Latency.P50 }, false, false}
	P99 = Metric{"p99", "99th percentile latency", "µs",
		func(r Result) *float64 { return r.Latency.P99 }, false, false}
	P999 = Metric{"p999", "99.9th percentile latency", "µs",
		func(r Result) *float64 { return r.Latency.P999 }, false, false}
	Bandwidth = Metric{"bandwidth", "bandwidth", "MiB/s",
		func(r Result) *float64 { return r.Bandwidth }, true, true}
	Rate = Metric{"rate", "message rate", "messages/s",
		func(r Result) *float64 { return r.Rate }, true, true}

	// PeakBandwidth is shown beside Bandwidth, and is too noisy to be among the Metrics that are compared.
	PeakBandwidth = Metric{"peak", "peak", "MiB/s",
		func(r Result) *float64 { return r.PeakBandwidth }, true, false}
)

// In returns the metric with its figures in the unit u, if it is a bandwidth. It returns any other unchanged.
func (m Metric) In(u quantity.Unit) Metric {
	if m.Unit != quantity.Mebibytes.Name {
		return m
	}
	inMiBs := m.Of
	m.Unit = u.Name
	m.Of = func(r Result) *float64 {
		if v := inMiBs(r); v != nil {
			return new(u.Of(*v))
		}
		return nil
	}
	return m
}

// Main returns the metric that r's test is meant to measure.
func (r Result) Main() Metric {
	switch {
	case r.PingPong:
		return Mean
	case r.Size == 0:
		return Rate
	}
	return Bandwidth
}

// Metrics lists all the metrics.
func Metrics() []Metric { return []Metric{Mean, P50, P99, P999, Bandwidth, Rate} }
