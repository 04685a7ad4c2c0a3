package batch

import (
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const clean = "# sizes\ngröße -t tag_bw -s 64k\n\nsmall -s 8\n"

func TestEveryWayOfSavingReadsAlike(t *testing.T) {
	utf16 := func(order unicode.Endianness, text string) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		if err != nil {
			t.Fatal(err)
		}
		return encoded
	}
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	want := []Line{{"f:2", "größe", []string{"-t", "tag_bw", "-s", "64k"}}, {"f:4", "small", []string{"-s", "8"}}}
	for name, text := range map[string]string{
		"clean": clean, "CRLF": crlf, "CR": strings.ReplaceAll(clean, "\n", "\r"), "BOM": "\ufeff" + clean,
		"UTF-16LE": utf16(unicode.LittleEndian, crlf), "UTF-16BE": utf16(unicode.BigEndian, clean),
		"tabs": strings.ReplaceAll(clean, " ", "\t\t"), "no-break spaces": strings.ReplaceAll(clean, " ", "\u00a0"),
		"blanks": strings.ReplaceAll(clean, "\n", " \t\n  ") + "\n\n", "no last newline": strings.TrimSpace(clean),
		"comments": strings.ReplaceAll(clean, "\n", " # -s 1, gr\xf6\xdfe\n"),
	} {
		if got, err := parse("f", strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %q, %v", name, got, err)
		}
	}
}

func TestBadFileIsNamedWithItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"":                                     "f has no tests",
		"# a\n\n":                              "f has no tests",
		"a\r\n\r\ngr\xf6\xdfe -s 8":            "f:3: the line is not UTF-8",
		"a\x00 \x00-\x00U\x00":                 "f:1: the line is not UTF-8",
		"a\n\x1b[2Jb":                          "f:2: the line has U+001B",
		"a\u202eb":                             "f:1: the line has U+202E",
		strings.Repeat("a", maxLabel+1):        "f:1: the label has 129 bytes, and the most is 128",
		"a" + strings.Repeat(" b", maxLine/2):  "f:1: the line has 16385 bytes, and the most is 16384",
		strings.Repeat("a\n", maxFile/2) + "a": "f is over the 1 MiB",
	} {
		if _, err := parse("f", strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: %v, want %q", text, err, want)
		}
	}
}
