package host

import (
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// A node that is idle keeps no time, which must not be counted against its next operation.
func TestAgesRunFromTheStartOfEachOperation(t *testing.T) {
	rig.Slow(t)
	r := rig.New(t, rig.RealPaths()[0])
	_, y, _, b := r.Nodes(weft.Config{})
	first := time.Now()
	r.StartRecv(b, weft.Match{Tag: 1}, 8)
	time.Sleep(3 * time.Second)
	second := time.Now()
	r.StartRecv(b, weft.Match{Tag: 2}, 8)
	time.Sleep(500 * time.Millisecond)
	s := r.Snapshot(y)
	if len(s.Pending) != 2 || s.Pending[0].What != "receive for tag 1" {
		t.Fatal(s)
	}
	ages := [][2]time.Duration{
		{3500 * time.Millisecond, time.Since(first)},
		{500 * time.Millisecond, time.Since(second)},
	}
	for i, bounds := range ages {
		if age := s.Pending[i].Age; age < bounds[0] || age > bounds[1]+time.Second {
			t.Errorf("%v, and it should be within %v", s.Pending[i], bounds)
		}
	}
}

func TestSnapshotNotesWhatElseMayBeWrong(t *testing.T) {
	t.Setenv("WEFT_TRANSPORT", "tcp")
	r := rig.New(t, rig.RealPaths()[0])
	node := r.Open(weft.Config{})
	l := r.Listen(node)
	r.Dial(r.Open(weft.Config{}), l.Addr().String())
	_, err := r.Open(weft.Config{Secret: rig.Secret}).Dial(r.Ctx, l.Addr().String())
	r.Is(err, weft.ErrCredentials)
	r.Eventually("the notes are all there", func() bool {
		text := r.Snapshot(node).String()
		return strings.Contains(text, "wait for Accept on "+l.Addr().String()+": 1") &&
			strings.Contains(text, "was refused") &&
			strings.Contains(text, "the nearest is WEFT_TRANSPORTS")
	})
	if refused := node.Stats().Refused; refused["credentials"] != 1 || refused["timeout"] != 0 {
		t.Fatal(refused)
	}
}
