package session

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

// checkResult returns an error if a client's result cannot be of this case. The server checks it
// because it reports the result as its own.
func checkResult(p perf.Plan, r results.Result) error {
	if r.Test != p.Test || r.Size != p.Size || r.Blocks != p.Blocks || r.Threads != p.Threads || r.Window != p.Window {
		return fmt.Errorf("the client sent a result that is not of %s at %d bytes", p.Test, p.Size)
	}
	numbers := append([]float64{float64(r.Iterations), float64(r.SampleOf), r.Seconds}, r.Slices...)
	l := r.Latency
	for _, v := range []*float64{l.Mean, l.P50, l.P99, l.P999, l.Max, r.Bandwidth, r.Rate} {
		if v != nil {
			numbers = append(numbers, *v)
		}
	}
	if r.CPU != nil {
		numbers = append(numbers, r.CPU.Client, *cmp.Or(r.CPU.Server, new(0.0)))
	}
	quantiles := slices.Clip(r.Distribution)
	if r.Percentile != nil {
		quantiles = append(quantiles, *r.Percentile)
	}
	for _, q := range quantiles {
		numbers = append(numbers, q.Micros, q.Percent, 100-q.Percent)
	}
	if slices.Min(numbers) < 0 || len(r.Slices) > results.MaxSlices {
		return fmt.Errorf("the client sent figures for %s that no run could give", p.Test)
	}
	return nil
}

// printable makes the text of a client's result safe to show.
func printable(r results.Result) results.Result {
	texts := []*string{
		&r.Test, &r.Transport, &r.Protocol, &r.SendMemory, &r.RecvMemory, r.Region, &r.Unmapped,
		r.GPUPath, &r.NotDirect, &r.Copied, r.HostBuffers, &r.Label,
	}
	for _, s := range texts {
		if s != nil {
			*s = wire.Printable(*s)
		}
	}
	for i, option := range r.Options {
		r.Options[i] = wire.Printable(option)
	}
	for i, rail := range r.Rails {
		r.Rails[i] = results.Rail{Name: wire.Printable(rail.Name), Reason: wire.Printable(rail.Reason)}
	}
	for i, n := range r.PassedOver {
		r.PassedOver[i] = results.Note{Transport: wire.Printable(n.Transport), Reason: wire.Printable(n.Reason)}
	}
	return r
}
