package perftest

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"strconv"
)

// The wire versions that matter.
const (
	oldestVersion   = 5.70
	firstNegotiator = 6.28

	// WireVersion is the one that is announced.
	WireVersion = "6.29"

	// silentVersion is announced in its place when there is to be no negotiation.
	silentVersion = "6.27"
)

// After its version and a NUL, Weft sends this mark and a byte of flags. perftest reads
// no further than the NUL.
const (
	weftMark          = "\x00weft"
	markBidirectional = 1
)

// terms is what the two ends agree on before they make their queues.
type terms struct {
	peerIsWeft bool

	cycle, line int   // small messages go round a buffer of cycle bytes, each on a line of its own
	mtu         int32 // as verbs counts it
}

func mtuBytes(code int32) int { return 128 << code }

// greet is the start of every conversation. mtu is the most that this side takes, and
// reads the most that it has under way. It fits s.Size to a datagram.
func greet(c *control, s *Settings, mtu int32, reads int) (t terms, err error) {
	version, bidirectional, err := t.exchangeVersions(c, s)
	if err != nil {
		return t, err
	}
	t.cycle, err = exchangeSize(c, "the size of a page", os.Getpagesize(), 1<<26)
	if err != nil {
		return t, err
	}
	if err := s.allows(t.cycle); err != nil {
		return t, err
	}
	t.line, err = exchangeSize(c, "the size of a cache line", 64, 1<<12)
	if err != nil {
		return t, err
	}
	theirs, err := c.exchange(step{what: "the MTU"}, []byte{'0' + byte(mtu), 0})
	if err != nil {
		return t, err
	}
	if theirs[0] < '1' || theirs[0] > '5' {
		return t, fmt.Errorf("the peer gave %q as its MTU, which is none", theirs)
	}
	t.mtu = min(mtu, int32(theirs[0]-'0'))
	s.fitDatagram(mtuBytes(t.mtu))
	var differences []string
	if t.peerIsWeft && bidirectional != s.Bidirectional {
		differences = append(differences, differs("-b", onOff(s.Bidirectional), onOff(bidirectional)))
	}
	// 6.28 negotiates whatever it is told.
	if t.peerIsWeft || version == firstNegotiator || version > firstNegotiator && s.offersNegotiation() {
		more, err := negotiate(c, s, version, reads)
		if err != nil {
			return t, err
		}
		differences = append(more, differences...)
	}
	return t, mismatch(differences)
}

func (t *terms) exchangeVersions(c *control, s *Settings) (version float64, bidirectional bool, err error) {
	mine := make([]byte, 16)
	announced := WireVersion
	if !s.offersNegotiation() {
		announced = silentVersion
	}
	if n := copy(mine, announced+weftMark); s.Bidirectional {
		mine[n] = markBidirectional
	}
	theirs, err := c.exchange(step{what: "versions"}, mine)
	if errors.As(err, new(outOfStepError)) {
		return 0, false, errors.New("the peer is not perftest, or was given --dont_xchg_versions: it did not begin with a version")
	} else if err != nil {
		return 0, false, err
	}
	if s.client() && string(theirs) == needsCredentials {
		return 0, false, errors.New("the server has a secret or TLS, and this end has none; give it the same WEFT_SECRET, or WEFT_TLS_CERT and its like")
	}
	text, _, _ := bytes.Cut(theirs, []byte{0})
	version, err = strconv.ParseFloat(string(text), 64)
	if err != nil || !(version < 1000) {
		return 0, false, fmt.Errorf("the peer is not perftest: it began with %q, and not with a version", theirs)
	}
	if version < oldestVersion {
		return 0, false, fmt.Errorf("the peer is perftest %s, and must be %.2f or later", text, oldestVersion)
	}
	flags, marked := bytes.CutPrefix(theirs[len(text):], []byte(weftMark))
	t.peerIsWeft = marked && len(flags) > 0
	return version, t.peerIsWeft && flags[0]&markBidirectional != 0, nil
}

// exchangeSize returns the larger of the two ends' powers of two.
func exchangeSize(c *control, what string, mine int, most uint32) (int, error) {
	message, err := c.exchange(step{what: what}, binary.BigEndian.AppendUint32(nil, uint32(mine)))
	if err != nil {
		return 0, err
	}
	// perftest sends 0 where the system does not say.
	theirs := cmp.Or(binary.BigEndian.Uint32(message), 1)
	if theirs > most || bits.OnesCount32(theirs) != 1 {
		return 0, fmt.Errorf("the peer gave %d as %s, which must be a power of two up to %d", theirs, what, most)
	}
	return max(mine, int(theirs)), nil
}
