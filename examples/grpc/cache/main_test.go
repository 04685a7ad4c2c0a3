package main

import (
	"os"
	"regexp"
	"testing"

	"github.com/weftcomm/weft/internal/testing/cachetest"
)

func TestMain(m *testing.M) {
	cachetest.Serve(cache)
	m.Run()
}

func TestValuesReachEveryServer(t *testing.T) { cachetest.Start(t, cache).CheckCommands() }

// This twin's count leaves out its .proto file, and the code that is generated from that.
func TestTheCacheOnWeftIsNoLonger(t *testing.T) {
	linesOfCode := func(path string) int {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return len(regexp.MustCompile(`(?m)^\t*[^\s/]`).FindAll(text, -1))
	}
	ours, theirs := linesOfCode("../../cache/main.go"), linesOfCode("main.go")
	t.Logf("%d lines on Weft, and %d on gRPC", ours, theirs)
	if ours > theirs {
		t.Fail()
	}
}
