package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Rank is what is known of one process of a job.
type Rank struct {
	Rank       int        `json:"rank"`
	Host       string     `json:"host"` // It is empty for a rank that is absent.
	Status     RankStatus `json:"status"`
	Reason     string     `json:"reason,omitempty"`
	Properties []Property `json:"properties"`

	findings []Finding
	asked    bool // It has asked whether to run the trials.
}

// RankStatus says whether a rank has finished its checks.
type RankStatus string

// The statuses of a rank. They are part of the JSON format.
const (
	Finished    RankStatus = "ok"
	Absent      RankStatus = "absent"      // The rank never joined.
	Lost        RankStatus = "lost"        // Its connection to rank 0 ended, or it sent what is no record.
	Silent      RankStatus = "silent"      // It stopped answering.
	Interrupted RankStatus = "interrupted" // Rank 0 was interrupted first.
)

// Differences is the group of the findings that compare the hosts of a job.
const Differences = "differences"

// Judge returns the findings of a job: the ranks that have not finished, what each rank has found, and in what
// the hosts differ. A finding that several ranks have made is listed once.
func Judge(ranks []Rank) []Finding {
	all := merge(ranks, func(r Rank) []Finding { return slices.Concat(r.judgeStatus(), r.findings) })
	order := func(f Finding) int { return slices.Index(groupOrder, f.Group) }
	slices.SortStableFunc(all, func(a, b Finding) int { return order(a) - order(b) })
	return append(all, judgeDifferences(ranks)...)
}

var groupOrder = []string{"job", "settings", "process", "rdma", "gpu", "transfers"}

func (r Rank) judgeStatus() []Finding {
	c := check{id: "ranks"}
	f := c.saw(Failure, "%s", r.Reason)
	switch r.Status {
	case Interrupted:
		return nil
	case Finished:
		f = c.saw(OK, "the checks have finished")
	case Absent:
		f = f.cure("See what the launcher or that rank has printed. If it is only late, set a longer WEFT_JOIN_TIMEOUT.")
	case Silent:
		f = f.cure("See whether its host is up, and run weft doctor --alone there. If it is only busy, " +
			"give a longer --timeout.")
	default:
		f = f.cure("See what the launcher or that rank has printed, and run weft doctor --alone on its host.")
	}
	f.Group = "job"
	return []Finding{f}
}

// merge lists each distinct finding once, with the ranks and hosts that have it.
func merge(ranks []Rank, findingsOf func(Rank) []Finding) (all []Finding) {
	index := map[[6]string]int{}
	for _, r := range ranks {
		for _, f := range findingsOf(r) {
			key := [...]string{f.Group, f.Check, f.Subject, string(f.Status), f.Seen, f.Cure}
			if _, seen := index[key]; !seen {
				index[key], all = len(all), append(all, f)
			}
			all[index[key]].blame(r)
		}
	}
	return all
}

// blame adds a rank and its host to those that the finding is about.
func (f *Finding) blame(r Rank) {
	if !slices.Contains(f.Ranks, r.Rank) {
		f.Ranks = append(f.Ranks, r.Rank)
	}
	if r.Host != "" && !slices.Contains(f.Hosts, r.Host) {
		f.Hosts = append(f.Hosts, r.Host)
	}
}

// variant is one value of a property, with the hosts, devices or ranks that have it.
type variant struct {
	value   string
	holders []string
	ranks   []Rank
}

// census is all the values that a job has for one property.
type census struct {
	check
	variants []*variant
}

func takeCensus(ranks []Rank) (all []*census) {
	index, counted := map[check]*census{}, map[[4]string]bool{}
	for _, r := range ranks {
		for _, p := range r.Properties {
			holder := strings.TrimSpace(r.Host + " " + p.Device)
			if p.OfRank {
				holder = fmt.Sprintf("rank %d on %s", r.Rank, r.Host)
			}
			vote := [...]string{p.Check, p.Name, holder, p.Value}
			if counted[vote] { // Each rank of a host reports that host's facts.
				continue
			}
			counted[vote] = true
			key := check{p.Check, p.Name}
			if index[key] == nil {
				index[key] = &census{check: key}
				all = append(all, index[key])
			}
			index[key].count(p.Value, holder, r)
		}
	}
	return all
}

func (c *census) count(value, holder string, r Rank) {
	i := slices.IndexFunc(c.variants, func(v *variant) bool { return v.value == value })
	if i < 0 {
		i, c.variants = len(c.variants), append(c.variants, &variant{value: value})
	}
	v := c.variants[i]
	v.holders, v.ranks = append(v.holders, holder), append(v.ranks, r)
}

var differenceCures = []struct{ check, cure string }{
	{sameDevices, "If a device is missing, look for it in lspci and dmesg. Check unlike hosts in separate jobs."},
	{sameFirmware, "Give all such devices the same firmware."},
	{sameDriver, "Install the same version everywhere, and restart the hosts that still run another."},
	{sameLink, "For a port, see its cable and its switch port. For PCIe, seat the device again, and see the BIOS."},
	{sameSettings, "Give every host and rank the same setting."},
}

// judgeDifferences returns a warning for each property that is not the same throughout the job.
func judgeDifferences(ranks []Rank) (all []Finding) {
	censuses := takeCensus(ranks)
	for _, kind := range differenceCures {
		compared, before := 0, len(all)
		for _, c := range censuses {
			switch {
			case c.id != kind.check:
			case len(c.variants) > 1:
				all = append(all, c.judge().cure("%s", kind.cure))
			case len(c.variants[0].holders) > 1:
				compared++
			}
		}
		switch c := (check{id: kind.check}); {
		case len(all) > before:
		case compared > 0:
			all = append(all, c.saw(OK, "no difference, in %d compared", compared))
		default:
			all = append(all, c.saw(Skipped, "no two hosts or devices have any to compare"))
		}
	}
	for i := range all {
		all[i].Group = Differences
		all[i] = all[i].printable()
	}
	return all
}

// judge names those that differ from the most common value. If no value is the most common, it names all.
func (c *census) judge() Finding {
	slices.SortStableFunc(c.variants, func(a, b *variant) int { return cmp.Compare(len(b.holders), len(a.holders)) })
	odd, rest := c.variants, ""
	if common := c.variants[0]; len(common.holders) > len(c.variants[1].holders) {
		odd, rest = odd[1:], fmt.Sprintf("; the other %d: %s", len(common.holders), common.value)
	}
	f := c.saw(Warning, "")
	var parts []string
	for _, v := range odd {
		parts = append(parts, List(v.holders, ", ")+": "+v.value)
		for _, r := range v.ranks {
			f.blame(r)
		}
	}
	slices.Sort(f.Ranks)
	f.Seen = List(parts, "; ") + rest
	return f
}

// List joins the first few of some names, and counts the others.
func List(names []string, separator string) string {
	const most = 16
	if len(names) > most {
		names = append(names[:most:most], "and "+strconv.Itoa(len(names)-most)+" more")
	}
	return strings.Join(names, separator)
}
