package doctor

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// Whatever a rank sends, the report has only printable text.
func FuzzRecord(f *testing.F) {
	f.Add([]byte(`{"version":1,"finding":{"group":"rdma","status":"note","seen":"\u001b[2J","hosts":["\n"]}}`))
	f.Add([]byte(`{"version":1,"property":{"check":"same-driver","name":"kernel","device":"\r","value":"\u202e"}}`))
	f.Add([]byte(`{"version":1,"setup":"","done":true}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		var rec record
		if json.Unmarshal(text, &rec) != nil {
			return
		}
		ranks := jobOf(1, func(*machine) {})
		_, err := new(collector).take(&ranks[1], rec)
		testtext.Printable(t, err)
		for _, finding := range Judge(ranks) {
			testtext.Lines(t, finding.Group+strings.Join(finding.Hosts, "")+finding.String())
		}
	})
}
