package results

import (
	"fmt"
	"slices"
	"testing"
)

func outline(results ...Result) (lines []string) {
	for _, s := range Group(results) {
		line := s.Name + ":"
		for _, c := range s.Cases {
			line += fmt.Sprintf(" %d×%d", c[0].Size, len(c))
		}
		lines = append(lines, line)
	}
	return lines
}

func TestSettingsPartSeriesAndOutcomesDoNot(t *testing.T) {
	base := Result{Test: "t", Transport: "p", Size: 8, SendMemory: "host", Threads: 1, Window: 32, Protocol: "eager"}
	for name, change := range map[string]func(*Result){
		"u over p":               func(r *Result) { r.Test = "u" },
		"t over q":               func(r *Result) { r.Transport = "q" },
		`a\x1b: t over p`:        func(r *Result) { r.Label = "a\x1b" },
		"t over p, UD":           func(r *Result) { r.Protocol = "UD" },
		"t over p, 4 QPs, UC":    func(r *Result) { r.Protocol, r.Options = "UC", []string{"UC", "4 QPs"} },
		"t over p, cuda to host": func(r *Result) { r.SendMemory = "cuda" },
		"t over p, host to cuda": func(r *Result) { r.RecvMemory = "cuda" },
		"t over p, plain slices": func(r *Result) { r.HostBuffers = new("plain") },
		"t over p, registered":   func(r *Result) { r.Region = new("registered") },
		"t over p, 2 threads":    func(r *Result) { r.Threads = 2 },
		"t over p, 9 blocks":     func(r *Result) { r.Blocks = 9 },
		"t over p, verified":     func(r *Result) { r.Verified = true },
	} {
		other := base
		change(&other)
		if got := outline(base, other); !slices.Equal(got, []string{"t over p: 8×1", name + ": 8×1"}) {
			t.Errorf("got %q, want %q second", got, name)
		}
	}
	again, smaller, narrow := base, base, base
	again.Protocol, again.GPUPath, again.Rails = "rendezvous", new("staged"), []Rail{{Name: "x"}}
	again.Interrupted, again.Threads = true, 0
	smaller.Size, smaller.Window = 0, 64
	narrow.Window = 4
	if got := outline(base, smaller, again); !slices.Equal(got, []string{"t over p: 0×1 8×2"}) {
		t.Errorf("a sweep is %q", got)
	}
	if got := outline(base, narrow); !slices.Equal(got, []string{"t over p, window 32: 8×1", "t over p, window 4: 8×1"}) {
		t.Errorf("two windows are %q", got)
	}
}

func TestABatchFileOfSizesIsASweep(t *testing.T) {
	var batch []Result
	for _, size := range []int{8, 1024} {
		for _, label := range []string{fmt.Sprint("a/", size), fmt.Sprint(size, "B"), "2"} {
			batch = append(batch, Result{Test: "t", Transport: "p", Size: size, Label: label})
		}
	}
	wantBatch := []string{"a: t over p: 8×1 1024×1", "t over p: 8×1 1024×1", "2: t over p: 8×1 1024×1"}
	if got := outline(batch...); !slices.Equal(got, wantBatch) {
		t.Errorf("the series are %q", got)
	}
}

func TestText(t *testing.T) {
	for v, want := range map[float64]string{
		0: "0", 0.0123: "0.012", 0.5: "0.500", 1: "1.00", 12.34: "12.3", 100: "100", 999.9: "1,000", 1234567.8: "1,234,568",
	} {
		if got := Figure(v); got != want {
			t.Errorf("%v is written %s, want %s", v, got, want)
		}
	}
	got := Printable("größe 'a\\b' 大\x1b[2J\r\n\x7f\u009b\u202e\xff")
	if want := `größe 'a\b' 大\x1b[2J\r\n\x7f\u009b\u202e` + "\uFFFD"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
