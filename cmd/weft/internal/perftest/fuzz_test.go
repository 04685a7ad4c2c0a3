package perftest

import (
	"bytes"
	"io"
	"math/bits"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// recording is a peer that sends fixed messages, ignores what it gets, and then closes the connection.
type recording struct{ messages [][]byte }

func (r *recording) receive(into []byte) (int, error) {
	if len(r.messages) == 0 {
		return 0, io.EOF
	}
	n := copy(into, r.messages[0])
	r.messages = r.messages[1:]
	return n, nil
}

func (*recording) send([]byte, time.Duration) error { return nil }
func (*recording) finish()                          {}
func (*recording) close()                           {}

// The input is the peer's messages, with a bar between them: the handshake, the negotiation, the description
// of a QP, and the results.
func FuzzConversation(f *testing.F) {
	bar, figure := []byte("|"), make([]byte, 8)
	for i, rest := range [][][]byte{
		{theirOffer(longOffer, nil), qpInfo{QP: 7}.text(false), figure, figure, figure, figure, figure},
		{theirOffer(longOffer, nil), qpInfo{GID: [16]byte{15: 1}}.text(true)},
		{theirOffer(shortOffer, map[int]uint32{0: 9, 4: 9, 8: 99, 20: 1})},
		{make([]byte, 56)},
		{theirOffer(longOffer, map[int]uint32{44: 9, 60: 1}), make([]byte, 64)},
	} {
		for _, version := range []string{"6.06", "6.28", "6.29" + weftMark} {
			for _, mode := range []uint8{0, 1, 4, 8} {
				f.Add(mode|uint8(i&1)<<1, bytes.Join(append(preamble(version), rest...), bar))
			}
		}
	}
	f.Fuzz(func(t *testing.T, mode uint8, messages []byte) {
		withGID := mode&2 != 0
		s := resolved(t, Program{Verb: Atomic}, func(s *Settings) {
			s.Pairs, s.Iterations, s.CM = 3, 700, mode&4 != 0
			if mode&1 != 0 {
				s.Server = "peer"
			}
			if mode&8 != 0 {
				s.Negotiation = ShortNegotiation
			}
		})
		c := newControl(t.Context(), &recording{bytes.Split(messages, bar)}, s)
		defer c.close()
		agreed, err := handshake(c, s, 4, 16)
		testtext.Printable(t, err)
		if err != nil {
			return
		}
		if agreed.mtu < 1 || agreed.mtu > 4 || agreed.cycle > 1<<26 || agreed.line > 1<<12 ||
			bits.OnesCount(uint(agreed.cycle*agreed.line)) != 1 {
			t.Fatalf("the terms are %+v", agreed)
		}
		if s.CM {
			_, err = exchangeBinary(c, step{}, qpInfo{}, agreed.wideQPInfo)
		} else {
			_, err = exchangeText(c, step{}, qpInfo{}, withGID)
		}
		if err == nil {
			_, err = exchangeFigures(c, 0, figures{})
		}
		testtext.Printable(t, err)
	})
}
