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
	if f.Mesh != nil {
		facts = append(facts, results.Fact{Name: "Ranks", Value: fmt.Sprint(len(f.Mesh.Hosts))},
			results.Fact{Name: "Findings", Value: fmt.Sprint(f.Mesh.Findings)})
	}
	return facts
}

// isStock reports whether stock perftest wrote the file, which then describes no machine.
func (f File) isStock() bool { return f.TestInfo != nil && f.Config.Role == "" }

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

// differences lists what differs, of all that both files describe.
func differences(before, after File) []Difference {
	all := []Difference{}
	if !before.isStock() && !after.isStock() {
		all = append(all, differingFacts(before.facts(), after.facts())...)
	}
	if before.TestInfo != nil && after.TestInfo != nil {
		all = append(all, differingFacts(before.TestInfo, after.TestInfo)...)
	}
	return all
}

func differingFacts(before, after []results.Fact) (all []Difference) {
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
	for _, name := range names {
		if pair := values[name]; pair[0] != pair[1] {
			all = append(all, Difference{name, cmp.Or(pair[0], "none"), cmp.Or(pair[1], "none")})
		}
	}
	return all
}
