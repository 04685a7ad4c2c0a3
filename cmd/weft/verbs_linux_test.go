package main

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

func TestVerbsRunsEveryTestAndSaysHow(t *testing.T) {
	inVM(t)
	for _, test := range perf.Tests() {
		want := "rendezvous, zero-copy"
		switch name := test.Name; {
		case strings.HasPrefix(name, "cuda_"):
			continue
		case strings.HasPrefix(name, "stream_"):
			want = "stream"
		case sizesFor(name)[0] == 4:
			want = "served"
		case !strings.HasPrefix(name, "tag_") && !strings.HasPrefix(name, "ucp_am_"):
			want = "native"
		}
		if r := verifies(t, "verbs", test.Name, ""); r.Protocol != want || len(r.Rails) != 2 || r.Copied != "" {
			t.Errorf("%s did not go by %s on two rails: %+v", test.Name, want, r)
		}
	}
	const settings = "WEFT_TRANSPORTS=verbs WEFT_DEVICE_ATOMICS=1 WEFT_RAILS=1 "
	text := output(t, settings+"perf --spawn -t ucp_fadd -n 50 -w 1 --verify").stdout.String()
	if !strings.Contains(text, "  native\n") || !strings.Contains(text, "\nOn rxe0:1:1, RoCE v2") ||
		strings.Contains(text, "server's node") {
		t.Errorf("the table is\n%s", text)
	}
}
