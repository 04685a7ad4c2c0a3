package loops

import (
	"encoding/binary"
	"fmt"
	"strings"
)

// pattern makes payloads in which each word depends on the thread, the
// direction, the message and the place. A stale, shifted or misrouted word is
// thus as wrong as a flipped bit.
type pattern struct {
	stream   uint64
	messages uint64
}

// Odd multipliers keep neighbours different in their lowest byte.
const (
	perStream  = 0xd6e8feb86659fd93
	perMessage = 0xbf58476d1ce4e5b9
	perWord    = 0x9e3779b97f4a7c15
)

func newPattern(thread int, fromClient bool) pattern {
	stream := uint64(2*thread + 1)
	if fromClient {
		stream++
	}
	return pattern{stream: stream}
}

func (p *pattern) next() uint64 {
	p.messages++
	return p.stream*perStream + p.messages*perMessage
}

// fill writes the next message.
func (p *pattern) fill(buf []byte) {
	word := p.next()
	for ; len(buf) >= 8; buf, word = buf[8:], word+perWord {
		binary.LittleEndian.PutUint64(buf, word)
	}
	for i := range buf {
		buf[i] = byte(word >> (8 * i))
	}
}

// check compares every byte with the next message.
func (p *pattern) check(buf []byte) error {
	word, at := p.next(), 0
	for at+8 <= len(buf) && binary.LittleEndian.Uint64(buf[at:]) == word {
		at, word = at+8, word+perWord
	}
	for i, got := range buf[at:min(at+8, len(buf))] {
		if want := byte(word >> (8 * i)); got != want {
			return fmt.Errorf("verification failed: byte %d of message %d is 0x%02x, not 0x%02x", at+i, p.messages, got, want)
		}
	}
	return nil
}

// checkEnd compares only the last whole word of the next message. It does not advance the pattern, so
// check can follow.
func (p pattern) checkEnd(buf []byte) error {
	if last := len(buf)/8 - 1; last >= 0 && binary.LittleEndian.Uint64(buf[8*last:]) != p.next()+uint64(last)*perWord {
		return fmt.Errorf("verification failed: the end of message %d was not there when its flag was", p.messages)
	}
	return nil
}

// skip passes over n messages.
func (p *pattern) skip(n int64) { p.messages += uint64(n) }

// IsMismatch reports whether an error says that either side was given wrong bytes. It goes by the
// text, since that is all that the other side sends of its error.
func IsMismatch(err error) bool {
	return err != nil && strings.Contains(err.Error(), "verification failed: ")
}
