package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
)

const (
	// meshWidth is the width of output that does not go to a terminal, such as a launcher's pipe.
	meshWidth = 100

	// meshLogPeriod is how often progress is printed when standard error is not a terminal.
	meshLogPeriod = 10 * time.Second
)

// meshView shows progress on standard error: on a terminal in one line that it rewrites, and
// elsewhere in a line now and then.
type meshView struct {
	quiet, terminal bool
	logged          time.Time
}

func newMeshView(quiet bool) *meshView {
	return &meshView{quiet: quiet, terminal: isTerminal(os.Stderr), logged: time.Now()}
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" }

func (v *meshView) progress(doing string) {
	switch {
	case v.quiet:
	case v.terminal:
		fmt.Fprintf(os.Stderr, "\r\x1b[K%s", doing)
	case time.Since(v.logged) >= meshLogPeriod:
		v.logged = time.Now()
		fmt.Fprintf(os.Stderr, "weft mesh: %s\n", doing)
	}
}

func (v *meshView) clear() {
	if v.terminal {
		v.progress("")
	}
}

// print writes the report to every destination, even if one fails.
func (f *meshFlags) print(r *mesh.Report) error {
	err := writeResultFiles(f.files(), r, os.Stderr)
	if f.json {
		if !r.Healthy {
			fmt.Fprint(os.Stderr, r.Summary())
		}
		return errors.Join(err, r.WriteJSON(os.Stdout))
	}
	t := mesh.Terminal{Width: meshWidth, Colour: isTerminal(os.Stdout) && os.Getenv("NO_COLOR") == ""}
	if width, _, bad := term.GetSize(int(os.Stdout.Fd())); bad == nil && width > 0 {
		t.Width = width
	}
	return errors.Join(err, r.WriteText(os.Stdout, t))
}
