package mesh

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// model stands in for a job and its ranks. Its pairs within a host are ten times as fast as the
// others.
type model struct {
	size, perHost int
	names         []string
	harm          func(e edge, alone bool, o *outcome)

	settings func(*Settings)
	describe func(rank int, inv *inventory) // This changes what a rank says of itself.
	after    func(rank int, r *reply)       // This changes what it says after the run.

	busy            []edge // These pairs are being measured.
	incasting       bool
	report          *Report
	alone, timeouts int // These count the measurements that ran alone, and those that had a timeout.
}

func (m *model) Rank() int { return 0 }
func (m *model) Size() int { return m.size }

func (m *model) Host(rank int) string {
	if m.names != nil {
		return m.names[rank]
	}
	return fmt.Sprint("h", rank/m.perHost)
}

func (m *model) Endpoint(context.Context, int) (*weft.Endpoint, error) { return nil, weft.ErrPeerLost }

func (m *model) drop(rank int, status Status, reason string) {
	m.report.Ranks[rank].Status, m.report.Ranks[rank].Reason = status, reason
}

func (m *model) measure(_ context.Context, links []edge, both bool) map[edge]*outcome {
	outcomes, failed := map[edge]*outcome{}, false
	m.busy = links
	for _, link := range links {
		for _, e := range []edge{link, link.reverse()} {
			outcomes[e] = new(outcome)
			if !m.report.usable(e) || e != link && !both {
				continue
			}
			o, us := outcomes[e], new(2.0)
			o.transport, o.bandwidth = "tcp", new(1000.0)
			o.ends = [2]*end{{}, {}}
			if m.report.hostOf(e.from) == m.report.hostOf(e.to) {
				o.transport, *o.bandwidth, *us = "shm", 10000, 0.2
			}
			o.latency = results.Latency{Mean: us, P50: us, P99: us, P999: us, Max: us}
			m.harm(e, !both || len(links) == 1, o)
			failed = failed || o.failure != ""
		}
	}
	if failed {
		m.timeouts++
	}
	if !both {
		m.alone++
	}
	return outcomes
}

// incast gives each sender an equal part of what it has alone.
func (m *model) incast(ctx context.Context, pairs []edge) map[edge]*outcome {
	m.incasting = true
	defer func() { m.incasting = false }()
	outcomes := m.measure(ctx, pairs, false)
	for _, e := range pairs {
		if o := outcomes[e]; o.bandwidth != nil {
			*o.bandwidth /= float64(len(pairs))
		}
	}
	return outcomes
}

func (m *model) inspect(context.Context) (replies []*reply) {
	for _, rank := range m.report.Ranks {
		var r *reply
		if rank.Status == OK {
			r = &reply{Ports: slices.Clone(rank.inventory.Ports)}
			if m.after != nil {
				m.after(rank.Rank, r)
			}
		}
		replies = append(replies, r)
	}
	return replies
}

func (m *model) run(t *testing.T, thresholds Thresholds) *Report {
	plan := Plan{LatencySize: 8, BandwidthSize: 1 << 20, SendMemory: "host", RecvMemory: "host"}
	s := Settings{
		Plan: plan, Pattern: OneWay, By: ByRank, SlowFactor: DefaultSlowFactor, NetworkFactor: DefaultNetworkFactor,
		Thresholds: thresholds, Unit: quantity.Mebibytes,
	}
	if m.settings != nil {
		m.settings(&s)
	}
	m.report = newReport(m, s)
	for rank := range m.size {
		if m.describe != nil {
			m.describe(rank, &m.report.Ranks[rank].inventory)
		}
	}
	if err := m.report.arrange(); err != nil {
		t.Fatal(err)
	}
	(&survey{m.report, s, m, func(string) {}}).run(t.Context())
	return m.report
}

// brief writes the findings without their messages.
func brief(r *Report) string {
	var all []string
	for _, f := range r.Findings {
		if len(f.Ranks) > 0 && len(f.Devices) == 0 {
			f.Hosts = nil // The ranks say enough.
		}
		text := strings.ReplaceAll(fmt.Sprintln(f.Kind, f.Ranks, f.Hosts, f.Devices, f.Direction, f.Metric), "[]", "")
		all = append(all, strings.Join(strings.Fields(text), " "))
	}
	slices.Sort(all)
	return strings.Join(all, "; ")
}
