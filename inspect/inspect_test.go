package inspect_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/inspect"
)

func TestHandlerServesTextAndJSON(t *testing.T) {
	node, err := weft.Open(weft.Config{Transports: []string{"tcp"}})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	if err := node.StartRecv(new(weft.Request), weft.Match{Tag: 7}, weft.Buffer{}); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		method, query, accept string
		status                int
		kind, text            string
	}{
		{"GET", "", "text/html,*/*", 200, "text/plain", "receive for tag 7 has waited"},
		{"GET", "?format=text", "application/json", 200, "text/plain", "the node has no peer"},
		{"GET", "?format=json", "", 200, "application/json", `"what":"receive for tag 7"`},
		{"GET", "", "application/json", 200, "application/json", `"endpoints":[]`},
		{"GET", "?format=<b>", "", 400, "text/plain", "text or json"},
		{"POST", "", "", 405, "text/plain", "only GET"},
	} {
		request := httptest.NewRequestWithContext(t.Context(), c.method, "/debug/weft"+c.query, http.NoBody)
		reply := httptest.NewRecorder()
		request.Header.Set("Accept", c.accept)
		inspect.Handler(node).ServeHTTP(reply, request)
		kind := reply.Header().Get("Content-Type")
		if reply.Code != c.status || !strings.HasPrefix(kind, c.kind) || !strings.Contains(reply.Body.String(), c.text) {
			t.Errorf("%+v got %d, %v: %s", c, reply.Code, reply.Header(), reply.Body)
		}
		if c.kind != "application/json" {
			continue
		}
		var s weft.Snapshot
		if json.Unmarshal(reply.Body.Bytes(), &s) != nil || len(s.Pending) != 1 || s.Taken.IsZero() {
			t.Errorf("the JSON does not give the snapshot back: %s", reply.Body)
		}
	}
}
