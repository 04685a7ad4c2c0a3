package main

import (
	"strings"
	"testing"
)

func TestOtherCommandsWarnOfTyposInOneLine(t *testing.T) {
	const want = "WEFT_SECERT is not a setting, and is ignored; the nearest is WEFT_SECRET. WEFT_TRANSPORT is"
	for _, line := range []string{"info", "perf --spawn -t tag_lat -n 10 --json"} {
		text := start(t, "WEFT_TRANSPORT=tcp WEFT_SECERT=hunter2 "+line).wait(0)
		if strings.Count(text, "\n") != 1 || strings.Contains(text, "hunter2") ||
			!strings.Contains(text, want) {
			t.Errorf("%s warned: %s", line, text)
		}
	}
}
