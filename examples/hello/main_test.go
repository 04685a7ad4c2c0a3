package main

import (
	"os"
	"strings"
	"testing"
)

func Example() {
	main()
	// Output: hello, with tag 7
}

func TestTheREADMEShowsThisProgram(t *testing.T) {
	source, err := os.ReadFile("main.go")
	if err != nil {
		t.Fatal(err)
	}
	readme, err := os.ReadFile("../../README.md")
	if err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(string(readme), "```go\n"+string(source)+"```") {
		t.Fatal("README.md and examples/hello/main.go differ")
	}
}
