package mesh

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// table is a list that the terminal and the page both show.
type table struct {
	Title, Caption string
	Headings       []string
	Rows           []tableRow
}

type tableRow struct {
	Marked bool
	Cells  []string
}

// maxTableRows bounds a table. The JSON object has every row.
const maxTableRows = 64

// tables returns those of the tables of cards, incasts and counters that have rows.
func (r *Report) tables() (all []table) {
	for _, t := range []table{r.cardTable(), r.incastTable(), r.counterTable()} {
		if more := len(t.Rows) - maxTableRows; more > 0 {
			marked := slices.DeleteFunc(slices.Clone(t.Rows), func(row tableRow) bool { return !row.Marked })
			others := slices.DeleteFunc(t.Rows, func(row tableRow) bool { return row.Marked })
			t.Rows = slices.Concat(marked, others)[:maxTableRows]
			t.Caption += fmt.Sprintf(" --json lists %d more.", more)
		}
		if len(t.Rows) > 0 {
			all = append(all, t)
		}
	}
	return all
}

func (r *Report) cardTable() table {
	t := table{
		Title:    "Cards",
		Caption:  "The numbers are those of the maps. A figure is the median of the card's pairs, in " + r.unit.Name + ".",
		Headings: []string{"card", "host", "port", "rank", "rate in Gb/s", "sends", "receives", "status"},
	}
	optional := func(v *float64) string {
		if v == nil {
			return "-"
		}
		return r.bare(byBandwidth, *v)
	}
	for i, c := range r.Cards {
		t.Rows = append(t.Rows, tableRow{c.Status != OK, []string{
			strconv.Itoa(i), results.Printable(c.Host), c.Device, strconv.Itoa(c.Rank), fmt.Sprint(c.Rate),
			optional(c.Sends), optional(c.Receives), c.Status.words(),
		}})
	}
	return t
}

func (r *Report) incastTable() table {
	t := table{
		Title:    "Incast",
		Caption:  "What each receiver took in from all of its senders at once, in " + r.unit.Name + ".",
		Headings: []string{"receiver", "senders", "total", "one alone", "slowest sender", "fastest sender", "status"},
	}
	for _, in := range r.Incasts {
		cells := []string{r.describeMember(in.member), strconv.Itoa(in.Senders)}
		for _, v := range []float64{in.Total, in.Alone, in.Slowest, in.Fastest} {
			cells = append(cells, r.bare(byBandwidth, v))
		}
		t.Rows = append(t.Rows, tableRow{in.Status != OK, append(cells, in.Status.words())})
	}
	return t
}

func (r *Report) counterTable() table {
	t := table{
		Title:    "Port counters that rose",
		Caption:  "They count for all of a host's programs, so a rise is a hint and no verdict.",
		Headings: []string{"host", "port", "counter", "rose by", "kind"},
	}
	for _, rise := range r.Counters {
		t.Rows = append(t.Rows, tableRow{rise.Kind == counters.Errors, []string{
			results.Printable(rise.Host), fmt.Sprintf("%s:%d", rise.Device, rise.Port), rise.Counter,
			results.Grouped(float64(rise.By), 0), string(rise.Kind),
		}})
	}
	return t
}

// counterSummary says which hosts' counters have been compared, if no table says more. It is empty if none has a port.
func (r *Report) counterSummary() string {
	var read int
	var unread []string
	for _, h := range r.Hosts {
		if len(h.Ports) > 0 && h.Inspected {
			read++
		} else if len(h.Ports) > 0 {
			unread = append(unread, results.Printable(h.Name))
		}
	}
	var text []string
	if read > 0 && len(r.Counters) == 0 {
		text = append(text, "No port counter of errors, retransmissions, pauses or congestion rose on "+
			results.Count(read, "host")+".")
	}
	if len(unread) > 0 {
		text = append(text, "The port counters of "+some(unread)+" could not be read after the run.")
	}
	return strings.Join(text, " ")
}
