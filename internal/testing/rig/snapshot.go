package rig

import (
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Snapshot takes a node's snapshot.
func (r *Rig) Snapshot(n *weft.Node) weft.Snapshot {
	r.Helper()
	s, err := n.Snapshot(r.Ctx)
	r.OK(err)
	return s
}

// Says waits until the node's snapshot has an operation whose line has all of words.
func (r *Rig) Says(n *weft.Node, words ...string) weft.Operation {
	r.Helper()
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		s := r.Snapshot(n)
		for _, o := range s.Pending {
			if !slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(o.String(), w) }) {
				return o
			}
		}
		if time.Since(began) > testproc.Patience/6 {
			r.Fatalf("no operation has %q in\n%s", words, s)
		}
	}
}

// Totals returns the node's counts for the transport that ep uses.
func (r *Rig) Totals(n *weft.Node, ep *weft.Endpoint) weft.PathStats {
	paths := n.Stats().Paths
	return paths[slices.IndexFunc(paths, func(p weft.PathStats) bool { return p.Transport == ep.Path().Transport })]
}
