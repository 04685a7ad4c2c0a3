package wire

import (
	"errors"
	"strings"
	"unicode"
)

// maxText bounds each piece of a peer's text that may reach an error or a log.
const maxText = 400

// Printable cuts a peer's text to one short line with no control characters.
func Printable(s string) string { return OneLine(s[:min(len(s), maxText)]) }

// OneLine replaces the control characters in a peer's text.
func OneLine(s string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, s)
}

// OnPeer returns an error for a failure on the peer, which the peer has described with this text.
func OnPeer(text string) error { return errors.New("on the peer, " + Printable(text)) }
