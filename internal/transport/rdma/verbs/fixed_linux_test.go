package verbs

import (
	"encoding/json"
	"testing"
)

// This text is protocol version 1. Peers of every release depend on it.
func TestTokensAndNewsAreFixed(t *testing.T) {
	const (
		place = `{"device":"d","port":1,"index":2,"gid":"::3","kind":1,"prefix":4,"lid":5,"by_gid":true,"mtu":6,"rate":7,"dialled":true}`
		lanes = `[{"epoch":1,"legs":[{"rail":1,"qp":2,"psn":3,"max_message":4,"reads":5,"landing":6,"landing_key":7}],"failure":"no"},{},{}]`
	)
	survives[token](t, `{"addresses":[`+place+`],"rails":2,"ends":[{"address":`+place+`,"peer":1,"qp":2,"psn":3,"failure":"no"}]}`)
	survives[news](t, `{"opened":`+lanes+`,"accepted":`+lanes+`}`)
}

func survives[T token | news](t *testing.T, text string) {
	t.Helper()
	var read T
	if err := json.Unmarshal([]byte(text), &read); err != nil {
		t.Fatal(err)
	}
	if written, err := json.Marshal(read); err != nil || string(written) != text {
		t.Errorf("%s has become %s, %v", text, written, err)
	}
}
