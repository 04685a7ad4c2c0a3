package results

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

// frozen returns a file of version 1 that has every field. Fields that come later go in another file.
func frozen(t *testing.T) (string, Document) {
	t.Helper()
	const path = "testdata/v1.json"
	text, err := os.ReadFile(path)
	d, readErr := ReadFile(path)
	must(t, err, readErr)
	if sum := fmt.Sprintf("%x", sha256.Sum256(text)); !strings.HasPrefix(sum, "a5f276bd8b3cca73") {
		t.Fatalf("%s stands for the files that users have, and must not change", path)
	}
	return string(text), d.Document
}

// survives reports each value of old that is not in now.
func survives(t *testing.T, path string, old, now any) {
	switch old := old.(type) {
	case map[string]any:
		fields, _ := now.(map[string]any)
		for name, value := range old {
			if _, ok := fields[name]; !ok {
				t.Errorf("%s.%s is lost", path, name)
			} else if name != "format_version" {
				survives(t, path+"."+name, value, fields[name])
			}
		}
	case []any:
		items, _ := now.([]any)
		if len(items) != len(old) {
			t.Fatalf("%s has %d items, and had %d", path, len(items), len(old))
		}
		for i := range old {
			survives(t, fmt.Sprint(path, ".", i), old[i], items[i])
		}
	default:
		if old != now {
			t.Errorf("%s is %v, and was %v", path, now, old)
		}
	}
}

func TestEveryFieldOfVersion1SurvivesARead(t *testing.T) {
	text, d := frozen(t)
	var written bytes.Buffer
	var old, now any
	must(t, d.WriteJSON(&written), json.Unmarshal([]byte(text), &old), json.Unmarshal(written.Bytes(), &now))
	survives(t, "", old, now)
}

// windowsForms returns a text as Windows' editors and shells save it.
func windowsForms(t *testing.T, text string) map[string]string {
	t.Helper()
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	little, err1 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	big, err2 := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(text)
	must(t, err1, err2)
	return map[string]string{"CRLF": crlf, "BOM": "\uFEFF" + text, "UTF-16LE": little, "UTF-16BE": big}
}

func TestAFileReadsTheSameInEveryForm(t *testing.T) {
	text, want := frozen(t)
	forms := windowsForms(t, text)
	forms["a later field"] = `{"later": [1], ` + text[1:]
	forms["perftest's"] = `{"test_info": {"test": "RDMA_Write_BW_Test"}, "results": {"MsgSize": 2}, "weft": ` + text + "}"
	for name, text := range forms {
		if got, err := read(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got.Document, want) {
			t.Errorf("%s: %v, %+v", name, err, got)
		}
	}
}

func TestEveryToolsFileReadsTheSameFromWindows(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.json")
	for _, path := range paths {
		text, err := os.ReadFile(path)
		want, readErr := ReadFile(path)
		must(t, err, readErr)
		for name, text := range windowsForms(t, string(text)) {
			if got, err := read(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("%s as %s: %v, %+v", path, name, err, got)
			}
		}
	}
}

// The files are from Debian's perftest 4.5 and from 26.04, over soft-RoCE.
func TestStockPerftestsFilesAreRead(t *testing.T) {
	for name, want := range map[string]string{
		"old-write_bw":        "ib_write_bw over verbs, RC; 4096 B, window 50: 17.2 MiB/s",
		"old-write_bw-server": "ib_write_bw over verbs, RC; 4096 B, window 50: 17.2 MiB/s",
		"old-gbits":           "ib_send_bw over verbs, RC, 2 QPs, bidirectional; 4096 B, window 50: 77.0 MiB/s",
		"old-lat":             "ib_send_lat over verbs, UD; 2 B, window 1: 61.0 µs",
		"old-atomic": "ib_atomic_bw over verbs, RC, compare-and-swap, events, lists of 5; 8 B, window 50: " +
			"0.034 MiB/s",
		"new-gbits": "ib_send_bw over verbs, RC, 2 QPs, bidirectional; 4096 B, window 50: 61.4 MiB/s",
		"new-timed": "ib_read_lat over verbs, RC; 2 B, window 1: 88.7 µs",
	} {
		s, err := ReadFile("testdata/perftest-" + name + ".json")
		must(t, err)
		r := s.Results[0]
		got := fmt.Sprintf("%s; %d B, window %d: %s %s",
			r.Key().name(), r.Size, r.Window, Figure(*r.Main().Of(r)), r.Main().Unit)
		if got != want {
			t.Errorf("%s is %s", name, got)
		}
	}
}

func TestStockBandwidthIsAsExactAsTheFileAllows(t *testing.T) {
	const head = "{\ntest_info: {\ntest: RDMA_Write_BW_Test,\n},\nresults: {\n"
	for row, want := range map[string]string{
		"MsgSize: 8388608,\nBW_average: 19.61,\nMsgRate: 0.000002,":  "19.6",
		"MsgSize: 8388608,\nBW_average: 0.16,\nMsgRate: 0.000002,":   "19.1",
		"MsgSize: 65536,\nBW_average: 196.08,\nMsgRate: 0.373993,":   "23,375",
		"MsgSize: 65536,\nBW_average: 23374.56,\nMsgRate: 0.373993,": "23,375",
		"MsgSize: 2,\nBW_average: 0.00,\nMsgRate: 0.001000,":         "0.002",
		"MsgSize: 2,\nBW_average: inf,\nMsgRate: -nan,":              "",
	} {
		s, err := read(strings.NewReader(head + row + "\n},\n}\n"))
		must(t, err)
		got := ""
		if mibs := s.Results[0].Bandwidth; mibs != nil {
			got = Figure(*mibs)
		}
		if got != want {
			t.Errorf("%q gives %s MiB/s, want %s", row, got, want)
		}
	}
}

func TestABadFileIsNamedWithTheCause(t *testing.T) {
	text, _ := frozen(t)
	t.Chdir(t.TempDir())
	const head = `{"format_version": 1, "results": [{"test": "a", "transport": "b", "size": 0}, `
	for _, c := range [][2]string{
		{"", "it is empty"},
		{"\uFEFF \r\n", "it is empty"},
		{"{\n\"format_version\": 1,\n\"res", "cut short at line 3"},
		{text[:len(text)-3], "cut short"},
		{"{}\n{}", "more text follows its JSON, at line 2"},
		{"\ntag_lat\npath size", "not JSON: line 2"},
		{"\x1b[2J", `not JSON: line 1: invalid character '\x1b'`},
		{"[1]", "a JSON array in place of an object"},
		{"null", "not a result file"},
		{`{"format_version": 0}`, "not a result file"},
		{`{"format_version": "1"}`, `"format_version" cannot be a JSON string`},
		{`{"format_version": 2, "results": "another shape"}`, "format_version is 2, and this weft reads up to 1"},
		{`{"weft": {"format_version": 2}}`, "format_version is 2"},
		{`{"test_info": {}, "results": {"MsgSize": 2}}`, "none of perftest's"},
		{"{\ntest_info: {\ntest: RDMA_Write_BW_Test,\n},\nresults: {\nbw_avg: 45.4,\n},\n}", "with --output"},
		{"{\ntest_info: {\ntest: RDMA_Write_BW_Test,\n},\nresults: {\nMsgSize: 2,\nBW_av", "line 7"},
		{"{\ntest_info: {\ntest: Send_BW_Test,\n},\nresults: {\nMsgSize: 2,\nMsgRate: 1,5,\n},\n}", "MsgRate"},
		{"{\n\"test_info\": {\n\"test\": \"Send_BW_Test\"\n},\n\"results\": {\n\"bw_avg\": 35.0,\n\n}\n}", "with --output"},
		{`{"format_version": 1, "pairs": [{"from": 0, "to": 1}]}`, `pair 1: it is from rank 0 to rank 1`},
		{`{"format_version": 1, "pairs": [], "ranks": [{"rank": 1}]}`, "include a rank 1"},
		{`{"format_version": 1, "pairs": [{"bandwidth_mib_s": -1}], "ranks": [{}]}`, "pair 1: it has the figure -1"},
		{`{"format_version": 2, "pairs": []}`, "format_version is 2"},
		{`{"test_info": {}, "weft": {"form`, "cut short"},
		{`{"format_version": 1, "machine": {"host": 7}}`, `"machine.host" cannot be a JSON number`},
		{`{"format_version": 1, "time": "noon"}`, `"time" is "noon", and must be`},
		{head + `{"test": "a", "transport": "b"}]}`, `result 2: it needs a "test", a "transport" and a "size"`},
		{head + `null]}`, "result 2: it needs"},
		{head + `{"latency_us": {"p50": "1,5"}}]}`, `result 2: "latency_us.p50" cannot be a JSON string`},
		{head + `{"test": "a", "transport": "b", "size": 1, "messages_per_s": -1}]}`, "result 2: it has the figure -1"},
	} {
		must(t, os.WriteFile("bad.json", []byte(c[0]), 0o666))
		_, err := ReadFile("bad.json")
		if !strings.HasPrefix(fmt.Sprint(err), "bad.json: ") || !strings.Contains(fmt.Sprint(err), c[1]) {
			t.Errorf("%.60q gives %v, want %q", c[0], err, c[1])
		}
	}
	for path, want := range map[string]string{"gone\a": `gone\a: no such file or directory`, ".": ".: is a directory"} {
		if _, err := ReadFile(path); fmt.Sprint(err) != want {
			t.Errorf("%q gives %v, want %s", path, err, want)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestAHugeFileIsNotReadToItsEnd(t *testing.T) {
	file := &io.LimitedReader{R: endless{}, N: 2 * MaxFileSize}
	if _, err := read(file); !strings.Contains(fmt.Sprint(err), "limit of 128 MiB") || file.N == 0 {
		t.Errorf("%v, with %d bytes left", err, file.N)
	}
}

func TestAFigureThatJSONCannotHoldIsNull(t *testing.T) {
	latency := Latency{Mean: new(math.NaN()), P50: new(2.0)}
	d := Document{Results: []Result{{Test: "a", Transport: "b", Rate: new(math.Inf(1)), Latency: latency}}}
	var text bytes.Buffer
	must(t, d.WriteJSON(&text))
	back, err := read(&text)
	must(t, err)
	if r := back.Results[0]; r.Rate != nil || r.Latency.Mean != nil || *r.Latency.P50 != 2 || d.Results[0].Rate == nil {
		t.Errorf("%+v came back from %+v", r, d.Results[0])
	}
}
