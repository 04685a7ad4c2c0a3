package main

import (
	"errors"
	"os"
	"strings"
	"testing"
)

func TestThePlotShowsTheManualsTables(t *testing.T) {
	page, err1 := os.ReadFile("../../docs/reference/performance.md")
	plot, err2 := os.ReadFile("../../docs/reference/ratios.svg")
	tables, err3 := parse(string(page))
	if err := errors.Join(err1, err2, err3); err != nil {
		t.Fatal(err)
	}
	if draw(tables) != string(plot) {
		t.Error("the plot is out of date: go run ./bench/plot <docs/reference/performance.md >docs/reference/ratios.svg")
	}
}

func TestEachOutcomeIsMarkedAndABadRowNamed(t *testing.T) {
	const page = header + `
|---|
| a <b> | 1 | 2 | 0.50x | 0.40-0.90 |
| c | 2 | 1 | 2.00x | 1.10-3.00 |
| e | 2 | 1 | level (1.20x) | 0.90-3.00 |
`
	tables, err := parse(page)
	if err != nil {
		t.Fatal(err)
	}
	svg := draw(tables)
	for name, colour := range map[string]string{"a &lt;b&gt;": behind, "c": ahead, "e": level} {
		if !strings.Contains(svg, ">"+name+`</text><g fill="`+colour) {
			t.Errorf("%s does not have the colour %s in\n%s", name, colour, svg)
		}
	}
	if _, err := parse(page + "| d | 2 | 1 | fast |\n"); err == nil || !strings.Contains(err.Error(), "| d |") {
		t.Errorf("got %v", err)
	}
}
