// Package abitest holds Go's declarations of a library's ABI against its installed header.
package abitest

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Struct pairs a Go type with a C one. A field's tag "c" is its C name.
type Struct struct {
	Go     reflect.Type
	C      string
	Prefix bool // Go declares only the first fields, and never allocates the struct.
}

// Check has the C compiler assert each offset, size and constant.
func Check(t *testing.T, headers []string, structs []Struct, constants map[string]uint64) {
	t.Helper()
	var source strings.Builder
	for _, h := range append(headers, "stddef.h") {
		fmt.Fprintf(&source, "#include <%s>\n", h)
	}
	if out, err := compile(source.String()); err != nil {
		testproc.Skip(t, fmt.Sprintf("it needs a C compiler and %v: %v\n%s", headers, err, out))
	}
	assert := func(expression string, value uint64) {
		message := fmt.Sprint(expression, " is not ", value)
		fmt.Fprintf(&source, "_Static_assert((unsigned long long)(%s) == %dull, %q);\n", expression, value, message)
	}
	for _, s := range structs {
		if !s.Prefix {
			assert("sizeof(struct "+s.C+")", uint64(s.Go.Size()))
		}
		for f := range s.Go.Fields() {
			name := f.Tag.Get("c")
			if name == "" && f.Name != "_" {
				t.Errorf("%v.%s has no C name", s.Go, f.Name)
			} else if name != "" {
				assert(fmt.Sprintf("offsetof(struct %s, %s)", s.C, name), uint64(f.Offset))
				assert(fmt.Sprintf("sizeof(((struct %s *)0)->%s)", s.C, name), uint64(f.Type.Size()))
			}
		}
	}
	for expression, value := range constants {
		assert(expression, value)
	}
	if out, err := compile(source.String()); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func compile(source string) ([]byte, error) {
	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader(source)
	return cc.CombinedOutput()
}
