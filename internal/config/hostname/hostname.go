// Package hostname checks the host names that users write.
package hostname

import (
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Valid reports whether text could be a host's name or IP address, with no port and no brackets. Valid text is
// safe to print. Without this check, a rank would treat malformed text as a name that does not resolve yet, and
// wait for it.
func Valid(text string) bool {
	foreign := func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune(" /[]", r) }
	if text == "" || !utf8.ValidString(text) || strings.ContainsFunc(text, foreign) {
		return false
	}
	_, err := netip.ParseAddr(text)
	return err == nil || !strings.Contains(text, ":")
}
