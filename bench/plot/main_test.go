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

func TestALossIsMarkedAndABadRowNamed(t *testing.T) {
	const page = header + "\n|---|\n| a <b> | 1 | 2 | 0.50x | 0.40-1.10 |\n| c | 2 | 1 | 2.00x | 0.90-3.00 |\n"
	tables, err := parse(page)
	if svg := draw(tables); err != nil || !strings.Contains(svg, `a &lt;b&gt;</text><g fill="`+behind) || !strings.Contains(svg, `c</text><g fill="`+ahead) {
		t.Errorf("%v\n%s", err, svg)
	}
	if _, err := parse(page + "| d | 2 | 1 | fast |\n"); err == nil || !strings.Contains(err.Error(), "| d |") {
		t.Errorf("got %v", err)
	}
}
