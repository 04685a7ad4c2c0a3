package mesh

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testtext"
	"github.com/weftcomm/weft/internal/wire"
)

func TestBadCommandsAreRefused(t *testing.T) {
	for text, good := range map[string]bool{
		`{"version":2,"step":"latency","peer":3}`:                                           true,
		`{"version":1,"step":"latency","peer":3}`:                                           false,
		`{"version":2,"step":"latency","peer":4}`:                                           false,
		`{"version":2,"step":"connect","peer":1}`:                                           false,
		`{"version":2,"step":"connect","peer":-1}`:                                          false,
		`{"version":2,"step":"flood"}`:                                                      false,
		`{"version":2,"step":"flood","flood":{"target":{"rank":2},"sources":[{"rank":0}]}}`: true,
		`{"version":2,"step":"flood","flood":{"target":{"rank":1}}}`:                        false,
		`{"version":2,"step":"flood","flood":{"sources":[{"rank":4}]}}`:                     false,
		`{"version":2,"step":"flood","flood":{"rate":-1}}`:                                  false,
		`{"version":2,"step":"dance"}`:                                                      false,
		`{"version":2,"step":"prepare"}`:                                                    false,
		`{"version":2,"step":"prepare","plan":{}}`:                                          false,
	} {
		var cmd command
		if err := json.Unmarshal([]byte(text), &cmd); err != nil || (cmd.check(1, 4) == nil) != good {
			t.Errorf("%s: %v, %v", text, err, cmd.check(1, 4))
		}
	}
}

func FuzzReply(f *testing.F) {
	f.Add(`{"serial":7,"bandwidth":1.5,"latency":{"mean":1,"p50":1,"p99":1,"p999":1,"max":1}}`)
	f.Add(`{"serial":7,"bandwidth":-1,"latency":{"mean":1,"p50":null}}`)
	f.Add(`{"serial":6,"bandwidth":1}`)
	f.Add(`{"serial":7,"failure":"\u001b[2J","inventory":{"gpu":{"name":"\n"},"ports":[{"state":"\n"}]}}`)
	f.Add(`{"serial":7,"bandwidth":1,"end":{"ports":["\n"],"copied":"\n","failed":[{"Reason":"\n"}]}}`)
	f.Add(`{"serial":7,"inflows":[{"bandwidth":1}],"rises":[{"counter":"\n"}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		for _, s := range []step{prepare, latency, bandwidth, flood, inspect} {
			var r reply
			cmd := command{Serial: 7, Step: s, Leads: true, Flood: &floodOrder{Sources: []peer{{}}}}
			if json.Unmarshal([]byte(text), &r) != nil || r.check(cmd) != nil {
				continue
			}
			testtext.Printable(t, r.Failure, r.Transport, fmt.Sprint(r.Ports, r.End))
			for _, rise := range r.Rises {
				testtext.Printable(t, rise.Device, rise.Counter)
			}
			if inv := r.Inventory; inv != nil {
				testtext.Printable(t, fmt.Sprint(inv.GPU, inv.Ports, inv.Transports))
			}
			if r.Failure == "" && s == flood {
				testtext.Printable(t, fmt.Sprint(*r.Inflows[0].End))
			}
			if r.Serial != 7 || r.Failure == "" && (s == bandwidth && r.Bandwidth <= 0 || s == latency && *r.Latency.P50 <= 0) {
				t.Errorf("for %s, this passed: %s", s, text)
			}
		}
	})
}

func TestTheLongestReplyFitsARecord(t *testing.T) {
	long := wire.Printable(strings.Repeat("<", maxRecord)) // JSON writes this character in six bytes.
	reasons := func(n int) []weft.Transport {
		return slices.Repeat([]weft.Transport{{Name: "mlx5_10:1", Reason: long}}, n)
	}
	e := &end{PassedOver: reasons(len(Transports())), Failed: reasons(maxFailedPorts), Copied: long}
	text, err := json.Marshal(reply{Failure: long, End: e, Inflows: slices.Repeat([]inflow{{End: e}}, MaxSenders)})
	if err != nil || len(text) > maxRecord {
		t.Errorf("it has %d bytes: %v", len(text), err)
	}
}
