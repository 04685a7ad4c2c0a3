package mesh

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/internal/topology"
)

// rdmaCluster is a model whose hosts have the ports a:1 and b:1, at 10 Gb/s. Its pairs between hosts use both.
func rdmaCluster(hosts, perHost int, describe func(int, *inventory), harm func(edge, *outcome)) *model {
	m := &model{size: hosts * perHost, perHost: perHost}
	m.describe = func(rank int, inv *inventory) {
		inv.Transports = []weft.Transport{{Name: shm}, {Name: "verbs"}, {Name: "ofi", Reason: "no such fabric"}, {Name: tcp}}
		for _, name := range []string{"a:1", "b:1"} {
			inv.Ports = append(inv.Ports, Port{Name: name, State: "ACTIVE", Physical: "LinkUp", Rate: 10, Configured: true})
		}
		if describe != nil {
			describe(rank, inv)
		}
	}
	m.harm = func(e edge, _ bool, o *outcome) {
		if o.transport == tcp {
			o.transport = "verbs"
			for side, member := range e.members() {
				o.ends[side] = &end{PassedOver: []weft.Transport{{Name: shm, Reason: "two hosts"}}, Direct: true}
				if port := m.report.members[member].Port; port != "" {
					o.ends[side].Ports, o.ends[side].Rails, o.ends[side].Rate = []string{port}, 1, 10
				} else {
					o.ends[side].Ports, o.ends[side].Rails, o.ends[side].Rate = []string{"a:1", "b:1"}, 2, 20
				}
			}
		}
		if harm != nil {
			harm(e, o)
		}
	}
	return m
}

// at changes the inventories of some ranks.
func at(change func(*inventory), ranks ...int) func(int, *inventory) {
	return func(rank int, inv *inventory) {
		if len(ranks) == 0 || slices.Contains(ranks, rank) {
			change(inv)
		}
	}
}

// touching changes the outcomes of the pairs over verbs that have one of some members, or if there are none, of all.
func touching(change func(*outcome), members ...int) func(edge, *outcome) {
	return func(e edge, o *outcome) {
		touches := len(members) == 0 || slices.Contains(members, e.from) || slices.Contains(members, e.to)
		if o.transport == "verbs" && touches {
			change(o)
		}
	}
}

func overTCP(o *outcome) {
	o.transport = tcp
	for side, e := range o.ends {
		o.ends[side] = &end{PassedOver: append(e.PassedOver, weft.Transport{Name: "verbs", Reason: "no route"})}
	}
}

func oneRail(failure string) func(*outcome) {
	return func(o *outcome) {
		for _, e := range o.ends {
			e.Ports, e.Rails, e.Rate = e.Ports[:1], 1, 10
			if failure != "" {
				e.Failed = []weft.Transport{{Name: "b:1", Reason: failure}}
			}
		}
	}
}

func TestPathsAndPortsAreJudged(t *testing.T) {
	lacksVerbs := func(why string) func(*inventory) { return func(inv *inventory) { inv.Transports[1].Reason = why } }
	unplugged := func(inv *inventory) { inv.Ports[1] = Port{Name: "b:1", State: "DOWN", Physical: "Polling"} }
	down := func(inv *inventory) { inv.Ports[1].State = "INIT" }
	expect := func(m *model, transport string) *model {
		m.settings = func(s *Settings) { s.Transport = transport }
		return m
	}
	for name, c := range map[string]struct {
		*model
		want, words string
	}{
		"all is well": {rdmaCluster(3, 2, nil, nil), "", "No port counter of errors"},
		"a rank has no RDMA": {rdmaCluster(4, 2, at(lacksVerbs("no library"), 3), touching(overTCP, 3)),
			"wrong_transport [3] [h1] [a:1 b:1]",
			"Rank 3 on h1, with a:1 and b:1, uses tcp in place of verbs, in 12 pairs: no library."},
		"a host has no RDMA": {rdmaCluster(2, 2, at(lacksVerbs("no library"), 2, 3), touching(overTCP)),
			"wrong_transport [2 3] [h1] [a:1 b:1]", "Host h1 (ranks 2-3)"},
		"no rank can use its ports": {rdmaCluster(2, 1, at(lacksVerbs("no library")), touching(overTCP)),
			"wrong_transport [0] [h0] [a:1 b:1]; wrong_transport [1] [h1] [a:1 b:1]", ""},
		"a setting rules RDMA out everywhere": {
			rdmaCluster(3, 1, at(lacksVerbs("it is not listed in WEFT_TRANSPORTS")), touching(overTCP)), "", ""},
		"a host's RDMA reaches no other": {rdmaCluster(4, 2, nil, touching(overTCP, 4, 5)),
			"wrong_transport [4 5] [h2] [a:1 b:1]", "no route"},
		"no RDMA reaches any other": {rdmaCluster(3, 1, nil, touching(overTCP)),
			"wrong_transport [0 1 2] [h0 h1 h2] [a:1 b:1]", "Every link of h0, h1 and h2"},
		"TCP is expected":   {expect(rdmaCluster(3, 2, nil, touching(overTCP)), tcp), "", ""},
		"verbs is expected": {expect(rdmaCluster(3, 2, nil, nil), "verbs"), "", ""},
		"libfabric is expected": {expect(rdmaCluster(2, 1, nil, nil), "ofi"),
			"wrong_transport [0] [h0] [a:1 b:1]; wrong_transport [1] [h1] [a:1 b:1]", "no such fabric"},

		"a port is down": {rdmaCluster(3, 1, at(unplugged, 1), touching(oneRail(""), 1)),
			"port_down [h1] [b:1]", "Host h1 has port b:1 down, though it is active on h0: its state is DOWN"},
		"every host has a spare port": {rdmaCluster(3, 1, at(unplugged), touching(oneRail(""))), "", "taken for spares"},
		"one host has a cable in its management port": {rdmaCluster(3, 1, func(rank int, inv *inventory) {
			inv.Ports = append(inv.Ports, Port{Name: "m:1", State: "DOWN", Physical: "Disabled"})
			if rank == 0 {
				inv.Ports[2] = Port{Name: "m:1", State: "ACTIVE", Physical: "LinkUp", Rate: 1, Configured: true}
			}
		}, nil), "", "taken for spares"},
		"a port is down on most hosts": {rdmaCluster(3, 1, at(unplugged, 1, 2), touching(oneRail(""))),
			"port_down [h1] [b:1]; port_down [h2] [b:1]", "active on h0"},
		"a rail has no subnet manager": {rdmaCluster(2, 1, at(down), touching(oneRail(""))),
			"port_down [h0] [b:1]; port_down [h1] [b:1]", "INIT"},
		"a host is cabled on its other port": {rdmaCluster(2, 1, func(rank int, inv *inventory) {
			inv.Ports[rank].State, inv.Ports[rank].Configured = "DOWN", false
		}, touching(oneRail(""))), "", ""},
		"a port has a lower rate": {rdmaCluster(3, 1, at(func(inv *inventory) { inv.Ports[0].Rate = 7.5 }, 2), nil),
			"slow_port [h2] [a:1]", "at 7.5 Gb/s, where h0 has it at 10 Gb/s"},
		"a host has another model": {
			rdmaCluster(3, 1, at(func(inv *inventory) { inv.Ports[0].Rate, inv.Ports[0].Model = 7.5, "old" }, 2), nil), "", ""},
		"a card is gone": {rdmaCluster(3, 1, at(func(inv *inventory) { inv.Ports = inv.Ports[:1] }, 0),
			touching(oneRail(""), 0)),
			"missing_port [h0] [b:1]", ""},
		"a host names its ports otherwise": {
			rdmaCluster(3, 1, at(func(inv *inventory) { inv.Ports[1].Name = "c:1" }, 0), nil), "", ""},

		"a rail of a host answers nothing": {rdmaCluster(4, 1, nil, touching(oneRail("no answer"), 2)),
			"rail_down [2] [h2] [b:1]", "no answer"},
		"a rank has fewer rails": {rdmaCluster(3, 3, nil, touching(oneRail(""), 4)),
			"rail_down [4] [h1] [a:1]", "has 1 rail where others have 2"},
		"a link loses a rail for a while": {
			rdmaCluster(4, 1, nil, func(e edge, o *outcome) { o.ends[0].Lost = e == edge{3, 1} }),
			"rail_down [1 3] [h1 h3] [a:1 b:1]", "Link 1 ↔ 3 (h1 ↔ h3), with a:1 and b:1, has lost a rail"},
		"ports of different rails are tried in vain": {rdmaCluster(3, 1, nil, touching(func(o *outcome) {
			o.ends[0].Failed = []weft.Transport{{Name: "c:1", Reason: "no answer"}}
			o.ends[1].Failed = []weft.Transport{{Name: "d:1", Reason: "no answer"}}
		})), "", ""},

		"a rank copies, and its peer gives reasons too": {rdmaCluster(2, 1, nil, func(e edge, o *outcome) {
			o.ends[0].Copied, o.ends[1].Copied = "the peer closed the queue pairs", "the queue pairs were closed"
			if e.to == 1 {
				o.ends[1].Copied = "a cannot register the memory"
			}
		}), "copied [1] [h1] [a:1 b:1]", "in 2 pairs: a cannot register the memory"},
		"a rank's pairs copy": {rdmaCluster(4, 1, nil, touching(func(o *outcome) { o.ends[1].Copied = "too old" }, 3)),
			"copied [3] [h3] [a:1 b:1]", "too old"},
		"all ranks copy": {rdmaCluster(3, 1, nil, touching(func(o *outcome) { o.ends[1].Copied = "an old library" })),
			"", "every rank's large messages are copied: an old library"},
	} {
		r := c.run(t, Thresholds{})
		if text := drawn(t, r, Terminal{Width: 100}); brief(r) != c.want || r.Broken() || !strings.Contains(text, c.words) {
			t.Errorf("if %s, want %q and %q, but got %q in\n%s", name, c.want, c.words, brief(r), text)
		}
	}
}

func TestWhatChangesDuringARunIsReported(t *testing.T) {
	m := rdmaCluster(3, 2, nil, nil)
	m.after = func(rank int, r *reply) {
		switch rank / 2 {
		case 0:
			r.Rises = []counters.Rise{{Device: "a", Port: 1, Counter: "symbol_error", Kind: counters.Errors, By: 1234}}
		case 1:
			r.Ports = r.Ports[:1]
		case 2:
			r.Ports[0].Rate = 5
		}
	}
	r := m.run(t, Thresholds{})
	if brief(r) != "port_down [h1] [b:1]; slow_port [h2] [a:1]" || len(r.Counters) != 1 || r.Counters[0].Host != "h0" {
		t.Errorf("the counters are %v, with: %s", r.Counters, r.Summary())
	}
	var page strings.Builder
	if err := r.WriteHTML(&page); err != nil || !strings.Contains(page.String(), "<td>symbol_error</td><td>1,234</td>") {
		t.Errorf("the page (%v) is\n%s", err, &page)
	}
	if text := drawn(t, r, Terminal{}); !strings.Contains(text, "h0    a:1   symbol_error  1,234") {
		t.Errorf("the text is\n%s", text)
	}
}

func TestCardsAreMeasuredOneByOne(t *testing.T) {
	var m *model
	card := func(member int) string { return m.report.nameMember(member) }
	halve := func(where func(from, to string) bool) func(edge, *outcome) {
		return func(e edge, o *outcome) {
			if where(card(e.from), card(e.to)) {
				*o.bandwidth /= 2
			}
		}
	}
	for _, c := range []struct {
		by             Layout
		perHost, pairs int
		harm           func(edge, *outcome)
		want           string
	}{
		{ByRail, 1, 40, nil, ""},
		{ByCard, 3, 80, nil, ""},
		{ByRail, 2, 40, halve(func(from, _ string) bool { return from == "h3 b:1" }),
			"slow_card [7] [h3] [b:1] out bandwidth"},
		{ByCard, 1, 80, halve(func(_, to string) bool { return to == "h0 a:1" }), "slow_card [0] [h0] [a:1] in bandwidth"},
		{ByRail, 1, 40, halve(func(from, _ string) bool { return from[3:] == "b:1" }),
			"slow_rail [h0 h1 h2 h3 h4] [b:1] both bandwidth"},
		{ByRail, 1, 40, halve(func(from, _ string) bool { return from[:2] == "h2" }),
			"slow_host [h2] [a:1 b:1] out bandwidth"},
		{ByRail, 1, 40, func(e edge, o *outcome) {
			if card(e.from) == "h1 b:1" || card(e.to) == "h1 b:1" {
				*o = outcome{failure: "no answer"}
			}
		}, "dead_card [1] [h1] [b:1]"},
	} {
		m = rdmaCluster(5, c.perHost, nil, c.harm)
		m.settings = func(s *Settings) { s.By = c.by }
		r := m.run(t, Thresholds{})
		if brief(r) != c.want || len(r.Pairs) != c.pairs || len(r.Cards) != 10 {
			t.Errorf("by %s, want %q in %d pairs, but got %q in\n%s", c.by, c.want, c.pairs, brief(r), drawn(t, r, Terminal{}))
		}
		for _, card := range r.Cards {
			named := slices.ContainsFunc(r.Findings, func(f Finding) bool {
				return slices.Contains(f.Hosts, card.Host) && slices.Contains(f.Devices, card.Device)
			})
			if named == (card.Status == OK) {
				t.Errorf("a card is %+v, with: %s", card, r.Summary())
			}
		}
		for _, p := range r.Pairs {
			if *p.FromHost == *p.ToHost || c.by == ByRail && p.FromDevice != p.ToDevice || c.want == "" && p.Measurements != 1 {
				t.Errorf("by %s, a pair is %+v", c.by, p)
			}
		}
		for _, round := range r.rounds() {
			var ranks []int
			for _, e := range round {
				ranks = appendNew(ranks, r.rank(e.from), r.rank(e.to))
			}
			if len(ranks) != 2*len(round) {
				t.Errorf("by %s, a rank is in two links of %v", c.by, round)
			}
		}
	}
}

func TestRailByRailNamesTheHostsThatHaveNoCardEvenIfMostHaveNone(t *testing.T) {
	m := rdmaCluster(5, 1, at(func(inv *inventory) { inv.Ports = nil }, 2, 3, 4), nil)
	m.settings = func(s *Settings) { s.By = ByRail }
	if r := m.run(t, Thresholds{}); brief(r) != "missing_port [h2]; missing_port [h3]; missing_port [h4]" {
		t.Error(r.Summary())
	}
}

func TestACardGoesToItsNearestRankAndKeepsItsRailUnderAnotherName(t *testing.T) {
	m := rdmaCluster(2, 2, func(rank int, inv *inventory) {
		inv.Distances = map[string]topology.Distance{inv.Ports[rank%2].Name: 30}
		if rank >= 2 {
			inv.Ports[0].Name, inv.Ports[1].Name = "x:1", "y:1"
		}
	}, nil)
	m.settings = func(s *Settings) { s.By = ByRail }
	var cards []string
	for _, c := range m.run(t, Thresholds{}).Cards {
		cards = append(cards, fmt.Sprint(c.Rail, " ", c.Device, " ", c.Rank))
	}
	if want := []string{"a:1 a:1 1", "a:1 x:1 2", "b:1 b:1 0", "b:1 y:1 3"}; !slices.Equal(cards, want) {
		t.Errorf("the cards are %q", cards)
	}
}

func TestIncastsAreJudged(t *testing.T) {
	tries := 0
	for name, c := range map[string]struct {
		harm        func(edge, *outcome)
		floor, want string
	}{
		"all is well": {func(edge, *outcome) {}, "40%", ""},
		"one collapses": {func(e edge, o *outcome) {
			if e.to == 2 {
				*o.bandwidth /= 2
			}
		}, "40%", "incast_collapse [2] [h1] [a:1 b:1] in bandwidth; missed_threshold [2] [h1] [a:1 b:1] in"},
		"one is slow once": {func(e edge, o *outcome) {
			tries++
			if e.to == 0 && tries <= 4 {
				*o.bandwidth /= 10
			}
		}, "40%", ""},
		"a sender starves": {func(e edge, o *outcome) {
			if e.to == 5 && e.from == 6 {
				*o.bandwidth /= 10
			}
		}, "1%", "starved_sender [5] [h2] [a:1 b:1] in"},
		"one fails": {func(e edge, o *outcome) {
			if e.to == 1 {
				*o = outcome{failure: "no answer"}
			}
		}, "40%", "failed_incast [1] [h0] [a:1 b:1] in"},
	} {
		var m *model
		m = rdmaCluster(4, 2, nil, func(e edge, o *outcome) {
			if m.incasting {
				c.harm(e, o)
			}
		})
		m.settings = func(s *Settings) { s.Pattern, s.Senders = Incast, 4 }
		r := m.run(t, Thresholds{Bandwidth: must(ParseFloor(c.floor))})
		if brief(r) != c.want {
			t.Errorf("if %s, want %q, but got %q in\n%s", name, c.want, brief(r), drawn(t, r, Terminal{Width: 100}))
		}
		if p := r.pair(edge{2, 0}); *p.OneWay != 1000 || *p.Bandwidth != 250 || r.pair(edge{1, 0}).Bandwidth != nil {
			t.Errorf("if %s, a pair is %+v", name, p)
		}
	}
}

func TestAFloorIsEchoedAsItWasTyped(t *testing.T) {
	const gigabit = 1e9 / 8 / (1 << 20)
	port := &end{Ports: []string{"a:1"}, Rate: 100}
	for _, c := range []struct {
		floor string
		mibs  float64
		end   *end
		want  string
	}{
		{"90Gbit/s", 45 * gigabit, port, "the bandwidth is 45 Gbit/s, and --min-bandwidth is 90 Gbit/s"},
		{"1000", 999.99, port, "the bandwidth is 999.99 MiB/s, and --min-bandwidth is 1000 MiB/s"},
		{"90%", 89 * gigabit, port,
			"the bandwidth is 89 Gb/s, or 89% of the 100 Gb/s of a:1, and --min-bandwidth is 90% of the port's rate"},
		{"90%", 91 * gigabit, port, ""},
		{"90%", 1, &end{}, ""},
		{"90%", 1e6, &end{Ports: []string{"eth0"}},
			"the rate of eth0 is unknown, and --min-bandwidth is 90% of the port's rate"},
	} {
		if got := must(ParseFloor(c.floor)).miss(c.mibs, c.end); got != c.want {
			t.Errorf("for %s, want %q, but got %q", c.floor, c.want, got)
		}
	}
}
