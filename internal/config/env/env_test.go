package env

import (
	"fmt"
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestNearest(t *testing.T) {
	for typed, want := range map[string]string{
		"WEFT_TRANSPORT":          "WEFT_TRANSPORTS",
		"WEFT_SECERT":             "WEFT_SECRET",
		"WEFT_SECRETFILE":         "WEFT_SECRET_FILE",
		"weft_secret":             "WEFT_SECRET",
		"Weft_Rails":              "WEFT_RAILS",
		"WEFT_RAIL":               "WEFT_RAILS",
		"WEFT_DEVICE":             "WEFT_DEVICES",
		"WEFT_NET_DEVICES":        "WEFT_DEVICES",
		"WEFT_TLS":                "WEFT_TLS_CA",
		"WEFT_TLS_CERTIFICATE":    "WEFT_TLS_CERT",
		"WEFT_TIMEOUT":            "WEFT_PEER_TIMEOUT",
		"WEFT_GPU_STAGE":          "WEFT_STAGE_GPU",
		"WEFT_ENCRYPTION":         "WEFT_ENCRYPT",
		"WEFT_MAX_UNMATCHED_BYTE": "WEFT_MAX_UNMATCHED_BYTES",
	} {
		if got := Unknown([]string{typed + "=1"}); !slices.Equal(got, []Typo{{typed, want}}) {
			t.Errorf("%s: %v, want %s", typed, got, want)
		}
	}
}

func TestAnySlipOfOneLetterFindsItsName(t *testing.T) {
	for _, name := range Names() {
		for i := len(prefix); i < len(name)-1; i++ {
			dropped, added := name[:i]+name[i+1:], name[:i]+"Q"+name[i:]
			swapped := name[:i] + name[i+1:i+2] + name[i:i+1] + name[i+2:]
			for _, typed := range []string{dropped, added, swapped} {
				if got := nearest(typed); got != name {
					t.Errorf("%s is taken for %s, not %s", typed, got, name)
				}
			}
		}
	}
}

func TestWhatIsNoTypo(t *testing.T) {
	environ := []string{
		"HOME=/", "WEFTY=1", "MY_WEFT_RAIL=1", "NOTE=WEFT_RAIL", "", "WEFT_TEST_GPU=1", "WEFT_BENCH_DIR=.",
		"WEFT_SERVICE_HOST=192.0.2.1", "WEFT_SERVICE_PORT=1",
		"WEFT_PORT=tcp://192.0.2.1:1", "WEFT_PORT_1_TCP_ADDR=192.0.2.1",
	}
	for _, name := range Names() {
		environ = append(environ, name+"=1")
	}
	if got := Unknown(environ); got != nil {
		t.Error(got)
	}
	if got := Unknown([]string{"WEFT_PORT=1"}); len(got) != 1 {
		t.Errorf("with no Service, WEFT_PORT gave %v", got)
	}
}

func TestTyposAreFewPrintableAndWithoutValues(t *testing.T) {
	huge := "WEFT_B" + strings.Repeat("B", 1<<17)
	environ := []string{"WEFT_\x1b[2J\n=hunter2", "WEFT_A=hunter2=WEFT_", "WEFT_A=again", huge}
	for i := range 2 * maxTypos {
		environ = append(environ, fmt.Sprint("WEFT_C", i, "="))
	}
	got := Unknown(environ)
	if len(got) != maxTypos || got[0].Name != `WEFT_\x1b[2J\n` || got[1].Name != "WEFT_A" ||
		len(got[2].Name) != maxName || strings.Contains(fmt.Sprint(got), "hunter2") {
		t.Error(got)
	}
}

// A variable's name may be passed around before it is read, so a name in any string literal counts as a use.
func TestEveryVariableInTheSourceIsListed(t *testing.T) {
	root, variable, found := os.DirFS("../../.."), regexp.MustCompile(`\bWEFT_[A-Z0-9_]*[A-Z0-9]\b`), 0
	err := fs.WalkDir(root, ".", func(file string, _ fs.DirEntry, err error) error {
		isProduct := strings.HasSuffix(file, ".go") && !strings.HasSuffix(file, "_test.go")
		if err != nil || !isProduct || strings.HasPrefix(file, "internal/config/env/") {
			return err
		}
		source, err := fs.ReadFile(root, file)
		var s scanner.Scanner
		s.Init(token.NewFileSet().AddFile(file, -1, len(source)), source, nil, 0)
		for _, kind, text := s.Scan(); kind != token.EOF; _, kind, text = s.Scan() {
			for _, name := range variable.FindAllString(text, -1) {
				found++
				if kind == token.STRING && !known(name) {
					t.Errorf("%s has %s; add it to Names in internal/config/env", file, name)
				}
			}
		}
		return err
	})
	if err != nil || found == 0 {
		t.Errorf("found %d names: %v", found, err)
	}
}
