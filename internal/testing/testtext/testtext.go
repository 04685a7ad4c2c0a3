// Package testtext checks text that may reach a terminal or a log.
package testtext

import (
	"fmt"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

// Printable fails the test if a value, as fmt prints it, has a character that could
// command a terminal or start a line.
func Printable(t testing.TB, values ...any) {
	t.Helper()
	for _, v := range values {
		unprintable := func(r rune) bool { return !unicode.IsGraphic(r) }
		if text := fmt.Sprint(v); !utf8.ValidString(text) || strings.ContainsFunc(text, unprintable) {
			t.Fatalf("%q is not printable", text)
		}
	}
}

// Lines is Printable for text of several lines.
func Lines(t testing.TB, text string) {
	t.Helper()
	Printable(t, strings.ReplaceAll(text, "\n", " "))
}
