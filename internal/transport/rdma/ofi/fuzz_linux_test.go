package ofi

import (
	"encoding/json"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

func FuzzToken(f *testing.F) {
	const efa = `{"protocol":{"provider":"efa","fabric":"efa","number":28,"version":4},`
	for _, seed := range []string{efa + `"rails":2}`, efa + `"rails":-1}`, `{"protocol":{"provider":"\u001b[2J"}}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var theirs token
		if json.Unmarshal(text, &theirs) != nil {
			return
		}
		x := &setup{protocol: protocol{"efa", "efa", 28, 4}, wanted: 2}
		err := x.accept(theirs)
		testtext.Printable(t, err)
		if err == nil && (theirs.Protocol != x.protocol || x.wanted < 1 || x.wanted > 2) {
			t.Fatalf("%q was accepted, for %d rails", text, x.wanted)
		}
	})
}

// A mover whose rails have all failed needs no library.
func FuzzControl(f *testing.F) {
	for _, seed := range []string{
		`{"epoch":1,"ends":[{"rail":9,"address":"AA=="}],"accesses":true}`, `{"epoch":2,"over":true,"failure":"\u001b"}`,
		`{"epoch":4294967295,"abandoned":1,"ping":3}`, `{"ends":[{"rail":0}]}`,
	} {
		f.Add([]byte(seed), []byte(`{"epoch":3}`))
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		m := newMover(new(node), new(packet.Link), nil, nil)
		for _, text := range [][]byte{first, second} {
			testtext.Printable(t, m.HandleControl(text))
			testtext.Printable(t, m.failure)
			if _, err := parseControl(m.TakeControl()); err != nil || m.session.live {
				t.Fatalf("after %q the session is %+v, and the answer has the error %v", text, m.session, err)
			}
		}
	})
}
