package verbs

import (
	"encoding/json"
	"testing"
)

// This text is protocol version 1. Peers of every release depend on it.
func TestTokensAndControlMessagesAreFixed(t *testing.T) {
	const (
		place = `{"device":"d","port":1,"index":2,"gid":"::3","kind":1,"prefix":4,"lid":5,"by_gid":true,` +
			`"mtu":6,"rate":7,"dialled":true}`
		ends = `[{"address":` + place + `,"peer":1,"qp":2,"psn":3,"failure":"no"}]`
		sets = `[{"epoch":1,"legs":[{"rail":1,"qp":2,"psn":3,"max_message":4,"reads":5,"landing":6,"landing_key":7}],` +
			`"failure":"no"},{},{}]`
	)
	survives[token](t, `{"addresses":[`+place+`],"rails":2,"ends":`+ends+`}`)
	survives[token](t, `{"addresses":[{"device":"d","port":1,"index":2,"gid":"::3","kind":0,"mtu":4,"rate":5,"links":2,`+
		`"bus":"b","keys":[65535],"distance":16,"gpu":true,"order":3,"atomics":true}],"next":`+ends+`}`)
	survives[controlMessage](t, `{"opened":`+sets+`,"accepted":`+sets+`}`)
}

func survives[T token | controlMessage](t *testing.T, text string) {
	t.Helper()
	var read T
	if err := json.Unmarshal([]byte(text), &read); err != nil {
		t.Fatal(err)
	}
	if written, err := json.Marshal(read); err != nil || string(written) != text {
		t.Errorf("%s has become %s, %v", text, written, err)
	}
}
