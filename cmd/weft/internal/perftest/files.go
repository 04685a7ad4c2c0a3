package perftest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// keptRows is how many of the latest rows the result files hold with --run_infinitely.
const keptRows = 1000

// files holds the content of the result files.
type files struct {
	saver    results.Saver
	began    time.Time
	document results.Document
	info     object
	rows     []object
}

// object is a JSON object that keeps the order of its members, on which scripts that parse perftest's file
// line by line may depend.
type object []member

type member struct {
	key   string
	value json.RawMessage
}

func quoted(text string) []byte {
	p, _ := json.Marshal(text) // Marshalling a string cannot fail.
	return p
}

func (o object) MarshalJSON() ([]byte, error) {
	members := make([][]byte, len(o))
	for i, m := range o {
		members[i] = fmt.Appendf(nil, "%s:%s", quoted(m.key), m.value)
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(members, []byte(","))), nil
}

// store adds a row to the result files. With --run_infinitely it also writes them.
func (r *report) store(w row) error {
	if r.JSON == "" && r.HTML == "" {
		return nil
	}
	if r.info == nil {
		r.describe()
	}
	var members object
	if r.Output == Full {
		members = object{
			{"MsgSize", strconv.AppendInt(nil, int64(w.size), 10)},
			{"n_iterations", strconv.AppendInt(nil, w.iterations, 10)},
		}
	}
	for _, c := range r.cells(w) {
		members = append(members, member{c.key, bytes.TrimSpace(fmt.Appendf(nil, c.format, c.value))})
	}
	from := max(0, len(r.rows)+1-keptRows)
	r.rows, r.document.Results = append(r.rows[from:], members), append(r.document.Results[from:], r.result(w))
	if r.Infinite {
		return r.finish()
	}
	return nil
}

func (r *report) describe() {
	r.info = object{{"test", quoted(strings.ReplaceAll(r.title(), " ", "_"))}}
	for _, f := range r.facts() {
		r.info = append(r.info, member{f.key, quoted(f.value)})
		if f.number {
			r.info[len(r.info)-1].value = []byte(f.value)
		}
	}
	config := results.Settings{
		Version: r.Version, Role: "server", Peer: r.Server, Buffers: "registered memory", Command: r.Command,
	}
	if r.client() {
		config.Role = "client"
	}
	if r.timed() {
		config.Seconds = new(r.Duration.Seconds())
	} else {
		config.Iterations = new(r.Iterations)
	}
	r.document = results.Document{
		FormatVersion: results.FormatVersion, Time: r.began, Config: config, Machine: results.ThisMachine(),
		Unit: quantity.Shown(r.Gigabits),
	}
}

// result converts a row to Weft's own format.
func (r *report) result(w row) results.Result {
	s := results.Result{
		Test: r.Name(), Size: w.size, Transport: "verbs", Protocol: r.Service.String(),
		Label: r.Label, Options: r.options(), SendMemory: "host", RecvMemory: "host",
		Iterations: w.iterations, Seconds: w.elapsed.Seconds(), Interrupted: w.interrupted,
		Window: r.TxDepth, Threads: r.Threads, Blocks: 1, SampleOf: 1, PingPong: r.Latency, Slices: w.slices,
		PassedOver: []results.Note{}, Rails: []results.Rail{{Name: r.rail(0)}}, Missed: w.missed,
	}
	if r.DualPort {
		s.Rails = append(s.Rails, results.Rail{Name: r.rail(r.Pairs - 1)})
	}
	// The kind of the peer's memory is not known, so it is recorded as host.
	if r.requester() {
		s.SendMemory = r.memoryKind()
	} else {
		s.RecvMemory = r.memoryKind()
	}
	s.Rate = new(w.rate)
	if w.timings != nil {
		s.Latency, s.Distribution = w.timings.stored()
		*s.Rate *= w.timings.trips
		for i := range s.Slices {
			s.Slices[i] *= w.timings.trips
		}
	}
	s.Bandwidth = new(inUnit(w.bytes(*s.Rate), false))
	if w.peak > 0 {
		s.PeakRate, s.PeakBandwidth = new(w.peak), new(inUnit(w.bytes(w.peak), false))
	}
	return s
}

// rail describes the path of QP i.
func (x *session) rail(i int) string {
	q, p := x.qps[i], x.portOf(i)
	name, global := fmt.Sprintf("%s:%d", p.Name, p.number), p.gid != nil
	if global {
		name += fmt.Sprintf(":%d", p.gid.Index)
	}
	return fmt.Sprintf("%s, from %s to %s, MTU %d", name, q.mine.port(global), q.peer.port(global), mtuBytes(x.agreed.mtu))
}

// options names what sets a run apart from others of its program and size.
func (s *Settings) options() (all []string) {
	for _, o := range [...]struct {
		set  bool
		name string
	}{
		{s.Service != ibverbs.RC, s.Service.String()},
		{s.Bidirectional, "bidirectional"},
		{s.Pairs > 1, fmt.Sprintf("%d QPs", s.Pairs)},
		{s.PostList > 1, fmt.Sprintf("lists of %d", s.PostList)},
		{s.Immediate || s.SendImmediate, "with an immediate"},
		{s.RecvList > 1, fmt.Sprintf("receive lists of %d", s.RecvList)},
		{s.PollBatch > 0, fmt.Sprintf("polls of %d", s.PollBatch)},
		{s.Multicast, "multicast"},
		{s.Validate, "validated"},
		{s.Reversed, "reversed"},
		{s.DualPort, "two ports"},
		{s.NullMR, "null MR"},
		{s.OnDemand, "on-demand paging"},
		{s.DataDirect, "Data Direct"},
		{s.Gap > 0, fmt.Sprintf("gaps of %v", s.Gap)},
		{s.CompareSwap, "compare-and-swap"},
		{s.Events, "events"},
		{s.SRQ, "SRQ"},
		{s.RateLimit > 0, fmt.Sprintf("limited to %g %v", s.RateLimit, s.RateUnit)},
	} {
		if o.set {
			all = append(all, o.name)
		}
	}
	return all
}

// finish writes the files, unless there is no row.
func (r *report) finish() (err error) {
	if r.JSON != "" && len(r.rows) > 0 {
		err = r.saver.Save(r.JSON, r.writeJSON, r.note)
	}
	if r.HTML != "" && len(r.rows) > 0 {
		err = errors.Join(err, r.saver.Save(r.HTML, r.document.WriteHTML, r.note))
	}
	return err
}

// writeJSON writes perftest's two members, test_info and results, and then Weft's own. As in perftest, results
// holds only the last row. Scripts pick its figures with grep, cut and awk, so each member has a line with no indent,
// and a run of one row names each figure once.
func (r *report) writeJSON(w io.Writer) error {
	var all []object
	if r.All || r.Infinite {
		all = r.rows
	}
	text, err := json.MarshalIndent(struct {
		Info    object           `json:"test_info"`
		Last    object           `json:"results"`
		All     []object         `json:"all_results,omitempty"`
		Version int              `json:"format_version"`
		Weft    results.Document `json:"weft"`
	}{r.info, r.rows[len(r.rows)-1], all, results.FormatVersion, r.document}, "", "")
	if err == nil {
		_, err = w.Write(append(text, '\n'))
	}
	return err
}

// storeMiss adds a missed floor to the stored row of a size.
func (r *report) storeMiss(size int, miss string) {
	for i := range r.document.Results {
		if stored := &r.document.Results[i]; stored.Size == size {
			stored.Missed = append(stored.Missed, miss)
		}
	}
}
