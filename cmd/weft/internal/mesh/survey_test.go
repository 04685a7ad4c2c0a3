package mesh

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"
)

// narrow and far harm the bandwidth and the latency of the pairs that they select.
func narrow(where func(from, to int) bool) func(edge, bool, *outcome) {
	return func(e edge, _ bool, o *outcome) {
		if where(e.from, e.to) {
			*o.bandwidth /= 5
		}
	}
}

func far(where func(from, to int) bool) func(edge, bool, *outcome) {
	return func(e edge, _ bool, o *outcome) {
		if where(e.from, e.to) || where(e.to, e.from) {
			*o.latency.P50 += 100
		}
	}
}

func dead(where func(from, to int) bool) func(edge, bool, *outcome) {
	return func(e edge, _ bool, o *outcome) {
		if where(e.from, e.to) || where(e.to, e.from) {
			*o = outcome{failure: "no answer"}
		}
	}
}

func TestSurveyNamesTheCause(t *testing.T) {
	link := func(a, b int) bool { return a == 5 && b == 2 }
	for _, c := range []struct {
		size, perHost int
		harm          func(edge, bool, *outcome)
		want          string
	}{
		{8, 4, func(edge, bool, *outcome) {}, ""},
		{9, 8, func(edge, bool, *outcome) {}, ""},
		{8, 1, narrow(link), "slow_link [5 2] out bandwidth"},
		{8, 8, narrow(link), "slow_link [5 2] out bandwidth"},
		{2, 1, narrow(func(a, _ int) bool { return a == 1 }), "slow_link [1 0] out bandwidth"},
		{8, 1, narrow(func(a, b int) bool { return link(a, b) || link(b, a) }), "slow_link [2 5] both bandwidth"},
		{8, 1, far(link), "slow_link [2 5] both latency"},
		{8, 1, narrow(func(a, b int) bool { return link(a, b) || a == 5 && b == 7 }),
			"slow_link [5 2] out bandwidth; slow_link [5 7] out bandwidth"},
		{8, 1, narrow(func(a, _ int) bool { return a == 3 }), "slow_rank [3] out bandwidth"},
		{7, 1, narrow(func(_, b int) bool { return b == 0 }), "slow_rank [0] in bandwidth"},
		{3, 1, narrow(func(a, b int) bool { return a == 1 || b == 1 }), "slow_rank [1] both bandwidth"},
		{8, 1, far(func(a, _ int) bool { return a == 3 }), "slow_rank [3] both latency"},
		{8, 1, narrow(func(a, b int) bool { return a == 3 || link(a, b) }),
			"slow_link [5 2] out bandwidth; slow_rank [3] out bandwidth"},
		{16, 8, narrow(func(a, b int) bool { return a == 3 && b >= 8 }), "slow_rank [3] out bandwidth"},
		{12, 4, narrow(func(a, b int) bool { return (a/4 == 1) != (b/4 == 1) }), "slow_host [h1] both bandwidth"},
		{80, 8, narrow(func(a, b int) bool { return a/8 == 7 && b/8 != 7 }), "slow_host [h7] out bandwidth"},
		{12, 4, narrow(func(a, b int) bool { return a/4 == 2 && b/4 == 2 }), "slow_host [h2] both bandwidth"},
		{16, 4, narrow(func(a, b int) bool { return a/4 == 3 && b/4 == 1 }), "slow_route [h3 h1] out bandwidth"},
		{8, 1, dead(link), "dead_link [2 5]"},
		{8, 1, func(e edge, _ bool, o *outcome) { // A one-way fault also slows the reverse.
			if link(e.from, e.to) {
				*o.bandwidth, *o.latency.P50 = 1, 500
			} else if link(e.to, e.from) {
				*o.bandwidth, *o.latency.P50 = 100, 500
			}
		}, "slow_link [5 2] out bandwidth"},
		{8, 1, func(e edge, alone bool, o *outcome) {
			if link(e.from, e.to) && !alone {
				*o = outcome{failure: "wrong data arrived", corrupt: true}
			}
		}, "bad_data [5 2]"},
		{8, 1, func(e edge, alone bool, o *outcome) { // A fault that goes away when measured alone is no finding.
			if !alone && e.from == 1 {
				*o.bandwidth, *o.latency.P50 = 1, 500
			} else if !alone && link(e.from, e.to) {
				*o = outcome{failure: "no answer"}
			}
		}, ""},
	} {
		random := rand.New(rand.NewPCG(1, 0))
		m := &model{size: c.size, perHost: c.perHost, harm: func(e edge, alone bool, o *outcome) {
			*o.bandwidth *= 1 + random.Float64()/5
			c.harm(e, alone, o)
		}}
		r := m.run(t, Thresholds{})
		if brief(r) != c.want || r.Healthy != (c.want == "") || m.alone > 4*minEvidence*fewTries {
			t.Errorf("%d ranks, %d a host: want %q, and got %q after %d measurements alone\n%s", c.size, c.perHost, c.want,
				brief(r), m.alone, r.Summary())
		}
	}
}

func TestARankThatIsCutOffCostsFewTimeouts(t *testing.T) {
	m := &model{size: 40, perHost: 1, harm: dead(func(a, b int) bool { return a == 7 && b != 0 })}
	r := m.run(t, Thresholds{})
	if brief(r) != "dead_rank [7]" || r.Ranks[7].Status != Cut || m.timeouts > minEvidence+1 {
		t.Errorf("after %d timeouts: %s", m.timeouts, r.Summary())
	}
}

func TestAMachineThatSlowsDownIsNoSlowLink(t *testing.T) {
	m := &model{size: 8, perHost: 1, harm: func(e edge, alone bool, o *outcome) {
		if alone || e.from == 2 {
			*o.bandwidth /= 10
		}
	}}
	if r := m.run(t, Thresholds{}); !r.Healthy {
		t.Error(r.Summary())
	}
}

// Each measurement is up to 10 times too slow, and a third of the latencies are a time slice.
func TestNoiseNeitherMakesNorHidesAFinding(t *testing.T) {
	const runs = 200
	for _, want := range []string{"", "slow_link [5 2] out bandwidth"} {
		wrong := 0
		for seed := range uint64(runs) {
			random := rand.New(rand.NewPCG(seed, 0))
			m := &model{size: 8, perHost: 8, harm: func(e edge, _ bool, o *outcome) {
				*o.bandwidth /= math.Pow(10, random.Float64())
				if want != "" && e == (edge{5, 2}) {
					*o.bandwidth /= 30
				}
				if random.IntN(3) == 0 {
					*o.latency.P50 = 2000
				}
			}}
			if brief(m.run(t, Thresholds{})) != want {
				wrong++
			}
		}
		t.Logf("%d of %d runs did not find %q", wrong, runs, want)
		if wrong > runs/100 {
			t.Fail()
		}
	}
}

func TestThresholdsAreHeldAlone(t *testing.T) {
	m := &model{size: 8, perHost: 1, harm: func(e edge, alone bool, o *outcome) {
		if !alone || e == (edge{1, 4}) {
			*o.bandwidth /= 2
		}
	}}
	r := m.run(t, Thresholds{Bandwidth: must(ParseFloor("900"))})
	if brief(r) != "missed_threshold [1 4]" || r.Broken() || r.pair(edge{1, 4}).Status != Slow {
		t.Error(r.Summary())
	}
	m.alone = 0
	r = m.run(t, Thresholds{Latency: 1})
	if len(r.Findings) != maxMisses+1 || m.alone != maxMisses*missTries ||
		!strings.Contains(r.Summary(), "51 other pairs") {
		t.Errorf("after %d measurements alone: %s", m.alone, r.Summary())
	}
}
