package mesh

import (
	"encoding/json"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
	"github.com/weftcomm/weft/internal/wire"
)

func TestBadCommandsAreRefused(t *testing.T) {
	for text, good := range map[string]bool{
		`{"version":1,"step":"latency","peer":3}`:  true,
		`{"version":2,"step":"latency","peer":3}`:  false,
		`{"version":1,"step":"latency","peer":4}`:  false,
		`{"version":1,"step":"connect","peer":1}`:  false,
		`{"version":1,"step":"connect","peer":-1}`: false,
		`{"version":1,"step":"dance"}`:             false,
		`{"version":1,"step":"prepare"}`:           false,
		`{"version":1,"step":"prepare","plan":{}}`: false,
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
	f.Add(`{"serial":7,"failure":"\u001b[2J","gpu":{"name":"\n"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		for _, s := range []step{latency, bandwidth} {
			var r reply
			if json.Unmarshal([]byte(text), &r) != nil || r.check(command{Serial: 7, Step: s, Leads: true}) != nil {
				continue
			}
			testtext.Printable(t, r.Failure, r.Transport)
			if r.GPU != nil {
				testtext.Printable(t, r.GPU.Name, r.GPU.Address)
			}
			if r.Serial != 7 || r.Failure == "" && (s == bandwidth && r.Bandwidth <= 0 || s == latency && *r.Latency.P50 <= 0) {
				t.Errorf("for %s, this passed: %s", s, text)
			}
		}
	})
}

func TestTheLongestReplyFitsARecord(t *testing.T) {
	escaped := make([]byte, maxRecord)
	for i := range escaped {
		escaped[i] = '<' // JSON writes this in six bytes.
	}
	text, err := json.Marshal(reply{Failure: wire.Printable(string(escaped)), GPU: &GPU{Name: string(escaped[:128])}})
	if err != nil || len(text) > maxRecord {
		t.Errorf("it has %d bytes: %v", len(text), err)
	}
}
