package results

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// This file reads the JSON file of stock perftest, as the Result that Weft's program of the same name would store.

var (
	perftestStart = regexp.MustCompile(`^\s*\{\s*"?test_info"?\s*:`)
	memberLine    = regexp.MustCompile(`(?m)^[ \t]*"?([\w. ]*\w)"?[ \t]*:[ \t]*(.*?)[ \t\r,]*$`)
	trailingComma = regexp.MustCompile(`,(\s*\})`)
)

// mendPerftest makes JSON of a file of stock perftest that is none, and returns any other text as it is. Before
// release 24.01 perftest quoted no key and few strings, and since then it still writes some trailing commas, and
// "inf" for a run that it could not time. It has one member on each line, and the lines keep their numbers.
func mendPerftest(text []byte) []byte {
	if !perftestStart.Match(text) || json.Valid(text) || bytes.Contains(text, []byte(`"weft"`)) {
		return text
	}
	text = memberLine.ReplaceAllFunc(text, func(line []byte) []byte {
		parts := memberLine.FindSubmatch(line)
		key, value := parts[1], parts[2]
		switch word := strings.TrimPrefix(string(value), "-"); {
		case word == "{":
			return fmt.Appendf(nil, `"%s": {`, key)
		case word == "inf" || word == "nan":
			value = []byte("null")
		case !json.Valid(value):
			value, _ = json.Marshal(string(value)) // Marshalling a string cannot fail.
		}
		return fmt.Appendf(nil, `"%s": %s,`, key, value)
	})
	return trailingComma.ReplaceAll(text, []byte("$1"))
}

// perftestInfo is the "test_info" of a perftest program's file.
type perftestInfo map[string]any

// text returns a member as text, or "" if there is none.
func (info perftestInfo) text(key string) string {
	if value := info[key]; value != nil {
		return fmt.Sprint(value)
	}
	return ""
}

// number returns a member that is a whole number, or else 0.
func (info perftestInfo) number(key string) int {
	n, _ := strconv.Atoi(info.text(key))
	return n
}

func (info perftestInfo) facts() []Fact {
	var f facts
	for _, key := range slices.Sorted(maps.Keys(info)) {
		f.add(key, info.text(key))
	}
	return f
}

// stockRow is the "results" of stock perftest's file, which is the last row of its table.
type stockRow struct {
	Size       *int     `json:"MsgSize"`
	Iterations int64    `json:"n_iterations"`
	Bandwidth  *float64 `json:"BW_average"`
	Mpps       *float64 `json:"MsgRate"`
	Mean       *float64 `json:"t_avg"`
	Typical    *float64 `json:"t_typical"`
	P99        *float64 `json:"percentile_99"`
	P999       *float64 `json:"percentile_99.9"`
	Max        *float64 `json:"t_max"`
}

// stockTest matches the name of a test, such as RDMA_Write_Bidirectional_BW_Test, and captures its verb and kind.
var stockTest = regexp.MustCompile(`^(?:RDMA_)?(Send|Write|Read|Atomic)_(?:\w+_)?(BW|Latency)_`)

func decodeStock(text []byte, info perftestInfo) (Document, error) {
	var file struct {
		Row stockRow `json:"results"`
	}
	if err := json.Unmarshal(text, &file); err != nil {
		return Document{}, explainDecodeError(err)
	}
	row, test := file.Row, stockTest.FindStringSubmatch(info.text("test"))
	switch {
	case test == nil:
		return Document{}, fmt.Errorf(`its "test" is %.80q, which is none of perftest's`, info.text("test"))
	case row.Size == nil || *row.Size < 0:
		return Document{}, errors.New(`its "results" have no "MsgSize" of 0 or more, ` +
			"which perftest leaves out with --output: run it without that flag")
	}
	r := Result{
		Test: "ib_" + strings.ToLower(test[1]), Size: *row.Size, Iterations: row.Iterations, PingPong: test[2] == "Latency",
		Transport: "verbs", Protocol: info.text("Connection_type"), Rails: []Rail{{Name: info.text("Device")}},
		Window: info.number("TX_depth"), Options: info.options(), SendMemory: "host", RecvMemory: "host",
	}
	// Only the side that begins the sending records its depth. The server's is taken to be perftest's default.
	memory := &r.SendMemory
	if r.Window == 0 {
		memory = &r.RecvMemory
	}
	*memory = info.memory()
	if r.PingPong {
		r.Test, r.Window = r.Test+"_lat", cmp.Or(r.Window, 1)
		r.Latency = Latency{Mean: row.Mean, P50: row.Typical, P99: row.P99, P999: row.P999, Max: row.Max}
	} else {
		const defaultDepth = 128
		perQP := row.Iterations / int64(max(info.number("Number_of_qps"), 1))
		r.Test, r.Window = r.Test+"_bw", cmp.Or(r.Window, int(min(defaultDepth, perQP)))
		r.Bandwidth, r.Rate = row.rates()
	}
	return Document{FormatVersion: FormatVersion, Results: []Result{r}}, r.checkFigures()
}

func (info perftestInfo) memory() string {
	switch {
	case info["cuda_device"] != nil:
		return "cuda"
	case info.text("Use_ROCm_memory") == "ON":
		return "rocm"
	case info.text("Use_MUSA_memory") == "ON":
		return "musa"
	}
	return "host"
}

// options returns Result.Options, in the words of Weft's perftest programs.
func (info perftestInfo) options() (all []string) {
	add := func(applies bool, option string) {
		if applies {
			all = append(all, option)
		}
	}
	named := func(part string) bool { return strings.Contains(info.text("test"), part) }
	connection, qps, list := info.text("Connection_type"), info.number("Number_of_qps"), info.number("Post_List")
	add(connection != "RC" && connection != "", connection)
	add(named("_Bidirectional_"), "bidirectional")
	add(qps > 1, fmt.Sprintf("%d QPs", qps))
	add(list > 1, fmt.Sprintf("lists of %d", list))
	add(named("_imm_"), "with an immediate")
	add(named("_CMP_AND_SWAP_"), "compare-and-swap")
	add(named("_Multicast_"), "multicast")
	add(info["Test with events"] != nil, "events")
	add(info.text("Using_SRQ") == "ON", "SRQ")
	add(info.text("Dual_port") == "ON", "two ports")
	return all
}

// rates returns the row's bandwidth in MiB/s, and its messages per second. The file does not say whether its
// bandwidth is in MiB/s or in Gb/s. So both figures come from the message rate, which has no such doubt. That is
// rounded to a message per second, so a slow run takes them from the bandwidth, in the unit that agrees with it.
func (row stockRow) rates() (mibs, perSecond *float64) {
	if row.Mpps == nil || !isFigure(math.Abs(*row.Mpps)*1e6*float64(*row.Size)) {
		return nil, nil
	}
	rate, mebibytes := *row.Mpps*1e6, float64(*row.Size)/(1<<20)
	if row.Bandwidth != nil && rate > 0 && mebibytes > 0 {
		const roundedTo, gigabit = 0.01, 1e9 / 8 / (1 << 20)
		for _, unit := range []float64{1, gigabit} {
			finer := *row.Bandwidth * unit / mebibytes
			if roundedTo*unit < mebibytes && math.Abs(finer-rate) <= 1 {
				return new(finer * mebibytes), &finer
			}
		}
	}
	return new(rate * mebibytes), &rate
}
