package results

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/config/units"
)

// Key is what a result was asked to measure. Results with the same Key are repeats of
// one case. What Weft chose by itself, such as the protocol, is no part of it.
type Key struct {
	test, transport, connection, label, options string
	sendMemory, recvMemory                      string
	size, window, threads, blocks               int
	registered, plain, verified                 bool
}

// Key returns the key of r's case.
func (r Result) Key() Key {
	k := Key{
		test: r.Test, transport: r.Transport, label: r.labelBesidesSize(),
		options:    strings.Join(slices.Sorted(slices.Values(r.Options)), ", "),
		sendMemory: cmp.Or(r.SendMemory, "host"), recvMemory: cmp.Or(r.RecvMemory, "host"),
		size: r.Size, window: r.Window, threads: max(r.Threads, 1), blocks: max(r.Blocks, 1),
		registered: r.Region != nil && *r.Region == "registered",
		plain:      r.HostBuffers != nil && *r.HostBuffers == "plain", verified: r.Verified,
	}
	// In a perftest program, the protocol is the type of queue pair that the user chose.
	if slices.Contains([]string{"RC", "UC", "UD"}, r.Protocol) {
		k.connection = r.Protocol
	}
	return k
}

// labelBesidesSize returns the label without the parts that only repeat the size. A batch file sweeps sizes
// with one labelled line for each, and those must form one series.
func (r Result) labelBesidesSize() string {
	return strings.Join(slices.DeleteFunc(strings.Split(r.Label, "/"), func(part string) bool {
		size, err := units.ParseSize(part)
		return err == nil && size == r.Size
	}), "/")
}

// name returns a series' name, which lists each setting that is not a default, except the size and the window.
func (k Key) name() string {
	parts := []string{k.test + " over " + k.transport}
	add := func(applies bool, part string) {
		if applies {
			parts = append(parts, part)
		}
	}
	add(k.connection != "" && !slices.Contains(strings.Split(k.options, ", "), k.connection), k.connection)
	add(k.sendMemory != "host" || k.recvMemory != "host", k.sendMemory+" to "+k.recvMemory)
	add(k.plain, "plain slices")
	add(k.registered, "registered")
	add(k.threads > 1, fmt.Sprint(k.threads, " threads"))
	add(k.blocks > 1, fmt.Sprint(k.blocks, " blocks"))
	add(k.verified, "verified")
	add(k.options != "", k.options)
	if k.label != "" {
		parts[0] = k.label + ": " + parts[0]
	}
	return Printable(strings.Join(parts, ", "))
}

// Series holds the cases that differ only in size, smallest first.
type Series struct {
	Name  string // It has passed through Printable.
	Cases []Case
}

// Case holds the repeats of one measurement. It has at least one.
type Case []Result

// Whole returns the runs that were not interrupted.
func (c Case) Whole() Case {
	return slices.DeleteFunc(slices.Clone(c), func(r Result) bool { return r.Interrupted })
}

// Values returns a figure of each run that has it.
func (c Case) Values(of func(Result) *float64) (values []float64) {
	for _, r := range c {
		if v := of(r); v != nil && isFigure(*v) {
			values = append(values, *v)
		}
	}
	return values
}

// Variants joins the distinct values that the runs have for one property, such as their Route.
func (c Case) Variants(of func(Result) string) string {
	var all []string
	for _, r := range c {
		all = append(all, of(r))
	}
	slices.Sort(all)
	return strings.Join(slices.Compact(all), " / ")
}

// Group sorts results into series, in the order of their first results.
func Group(results []Result) (all []Series) {
	// A sweep may narrow its window as the size grows. So a series is split by window only if some size ran
	// with several windows.
	for _, family := range partition(results, func(r Result) Key { k := r.Key(); k.size, k.window = 0, 0; return k }) {
		name, cases := family[0].Key().name(), partition(family, Result.Key)
		if len(cases) == len(partition(family, func(r Result) int { return r.Size })) {
			all = append(all, newSeries(name, cases))
			continue
		}
		for _, same := range partition(family, func(r Result) int { return r.Window }) {
			all = append(all, newSeries(fmt.Sprint(name, ", window ", same[0].Window), partition(same, Result.Key)))
		}
	}
	return all
}

func newSeries(name string, cases [][]Result) Series {
	s := Series{Name: name}
	for _, c := range cases {
		s.Cases = append(s.Cases, c)
	}
	slices.SortFunc(s.Cases, func(a, b Case) int { return cmp.Compare(a[0].Size, b[0].Size) })
	return s
}

// partition puts items with the same key together, and otherwise keeps their order.
func partition[T any, K comparable](items []T, key func(T) K) (parts [][]T) {
	index := map[K]int{}
	for _, item := range items {
		k := key(item)
		if _, seen := index[k]; !seen {
			index[k], parts = len(parts), append(parts, nil)
		}
		parts[index[k]] = append(parts[index[k]], item)
	}
	return parts
}
