// Package batch reads ucx_perftest's batch files: on each line a label, and then flags.
package batch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on a file, in bytes of UTF-8.
const (
	maxFile  = 1 << 20
	maxLine  = 16 << 10
	maxLabel = 128
)

// Line is a line that names a test. All its text is printable.
type Line struct {
	Place string // This is FILE:NUMBER.
	Label string
	Args  []string
}

// Read returns the lines of a file that are neither blank nor comments. There is at least one.
func Read(path string) ([]Line, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return parse(path, file)
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func parse(name string, r io.Reader) (lines []Line, err error) {
	decoded := transform.NewReader(r, textunicode.BOMOverride(textunicode.UTF8.NewDecoder()))
	text, err := io.ReadAll(io.LimitReader(decoded, maxFile+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFile {
		return nil, fmt.Errorf("%s is over the %d MiB that a batch file may have", name, maxFile>>20)
	}
	for i, line := range strings.Split(lineEnds.Replace(string(text)), "\n") {
		place := fmt.Sprintf("%s:%d", name, i+1)
		words, err := split(line)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", place, err)
		}
		if len(words) > 0 {
			lines = append(lines, Line{place, words[0], words[1:]})
		}
	}
	if len(lines) == 0 {
		return nil, fmt.Errorf("%s has no tests, only blank lines and comments", name)
	}
	return lines, nil
}

// split returns the words of a line that come before any comment.
func split(line string) ([]string, error) {
	if len(line) > maxLine {
		return nil, fmt.Errorf("the line has %d bytes, and the most is %d", len(line), maxLine)
	}
	words := strings.Fields(line)
	if i := slices.IndexFunc(words, func(w string) bool { return w[0] == '#' }); i >= 0 {
		words = words[:i]
	}
	for _, r := range strings.Join(words, " ") {
		switch {
		case r == 0 || r == utf8.RuneError:
			return nil, errEncoding
		case !unicode.IsPrint(r):
			return nil, fmt.Errorf("the line has %U, which is not a printable character", r)
		}
	}
	if len(words) > 0 && len(words[0]) > maxLabel {
		return nil, fmt.Errorf("the label has %d bytes, and the most is %d", len(words[0]), maxLabel)
	}
	return words, nil
}

var errEncoding = errors.New("the line is not UTF-8; save the file as that, or as UTF-16 with a byte order mark")
