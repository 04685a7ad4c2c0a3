package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/sys/sysfs"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// giveEachSideACard makes each snapshot that of a card of its own, whose pause frames rise at each reading.
func giveEachSideACard(t *testing.T) {
	t.Helper()
	var cards atomic.Int32
	readCounters = func() counters.Snapshot {
		name := fmt.Sprintf("sys/class/infiniband/mlx5_%d/ports/1/gid_attrs/ndevs/0", cards.Add(1))
		var pauses uint64
		return counters.Source{
			Root: sysfs.Root{FS: fstest.MapFS{name: {Data: []byte("eth0")}}},
			Interface: func(string) (map[string]uint64, error) {
				pauses += 7
				return map[string]uint64{"rx_prio3_pause": pauses}, nil
			},
		}.Read()
	}
	t.Cleanup(func() { readCounters = counters.Read })
}

func TestBothSidesReportBothHostsCounters(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	giveEachSideACard(t)
	var client, server log
	address, serverEnded := serve(ctx, &server, roomy)
	floored := brief
	floored.Thresholds.Rate = 1e12
	if err := errors.Join(Run(ctx, address, []perf.Case{floored}, Limits{}, &client), serverEnded()); err != nil {
		t.Fatal(err)
	}
	for _, side := range []log{client, server} {
		var got []string
		for _, rise := range side.rises {
			rise.Host = ""
			got = append(got, rise.String())
		}
		want := []string{"mlx5_1:1 rx_prio3_pause rose by 7 (pauses)", "mlx5_2:1 rx_prio3_pause rose by 7 (pauses)"}
		slices.Sort(got)
		if !slices.Equal(got, want) || side.rises[0].Host == "" || len(side.results[0].Missed) != 1 {
			t.Errorf("a side has %v, and the result %+v", side.rises, side.results)
		}
	}
}

// The side that is told of a failure has the other's counters with it, however slow either is.
func TestAFailedRunHasCountersToo(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	giveEachSideACard(t)
	var client, server log
	address, serverEnded := serve(ctx, &server, roomy)
	err := Run(ctx, address, []perf.Case{brief, {Test: "no_such_test"}}, Limits{}, &client)
	if theirs := serverEnded(); err == nil || !strings.Contains(fmt.Sprint(theirs), "no_such_test") {
		t.Fatal(err, theirs)
	}
	if len(server.rises) != 2 || len(client.rises) == 0 {
		t.Errorf("the server has %v, and the client %v", server.rises, client.rises)
	}
}

func TestCountersOfTwoSidesAreJoined(t *testing.T) {
	report := func(host, kernel string, by uint64) portReport {
		return portReport{host, kernel, []counters.Rise{{Device: "d", Port: 1, Counter: "c", Kind: counters.Errors, By: by}}}
	}
	const ours = "[a d:1 c rose by 1 (errors)"
	for want, theirs := range map[string]portReport{
		ours + "]":                             report("container", "ours", 2),
		ours + " b? d:1 c rose by 2 (errors)]": report("b\x1b", "theirs", 2),
		"[a (client) d:1 c rose by 1 (errors) a (server) d:1 c rose by 2 (errors)]": report("a", "theirs", 2),
	} {
		if got := fmt.Sprint(joinReports(report("a", "ours", 1), theirs, serverRole)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	flood := portReport{"b", "b", make([]counters.Rise, 9*maxRises)}
	if got := joinReports(portReport{}, flood, serverRole); len(got) != maxRises {
		t.Errorf("it took %d counters", len(got))
	}
}
