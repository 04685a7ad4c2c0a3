package compare

import (
	"cmp"
	"fmt"
	"net"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func (f File) source() Source {
	return Source{
		File: results.Printable(f.Name), Host: results.Printable(f.Machine.Host),
		Version: results.Printable(f.Config.Version), Time: f.When(),
	}
}

// facts returns what, besides the cases' own settings, could move the figures.
func (f File) facts() []results.Fact {
	facts := append(f.Machine.Facts(), results.Fact{Name: "Other side", Value: results.Printable(f.peer())})
	if f.Failure != "" {
		facts = append(facts, results.Fact{Name: "Ended early", Value: results.Printable(f.Failure)})
	}
	if len(f.Config.CPUs) > 0 {
		facts = append(facts, results.Fact{Name: "Pinned to CPUs", Value: fmt.Sprint(f.Config.CPUs)})
	}
	return facts
}

// peer names the other side of the run. It leaves out the port, which may differ in each run.
func (f File) peer() string {
	if f.Config.Spawn {
		return "spawned"
	}
	if host, _, err := net.SplitHostPort(f.Config.Peer); err == nil {
		return host
	}
	return f.Config.Peer
}

func differences(before, after []results.Fact) []Difference {
	var names []string
	values := map[string][2]string{}
	for side, facts := range [][]results.Fact{before, after} {
		for _, f := range facts {
			pair, seen := values[f.Name]
			if !seen {
				names = append(names, f.Name)
			}
			pair[side] = f.Value
			values[f.Name] = pair
		}
	}
	all := []Difference{}
	for _, name := range names {
		if pair := values[name]; pair[0] != pair[1] {
			all = append(all, Difference{name, cmp.Or(pair[0], "none"), cmp.Or(pair[1], "none")})
		}
	}
	return all
}
