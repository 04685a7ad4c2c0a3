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

// These are versions of perftest's protocol.
const (
	oldestVersion   = 5.70 // The oldest that is accepted.
	firstNegotiator = 6.28 // The first that compares the two ends' settings.

	// From this version on, the binary description of a QP has a second address.
	firstWideQPInfo = 6.29

	// WireVersion is the version that Weft announces.
	WireVersion = "6.29"

	// noNegotiationVersion is announced instead when the peer must not negotiate.
	noNegotiationVersion = "6.27"
)

// After its version and a NUL, Weft sends this mark and a byte of flags. perftest reads
// no further than the NUL.
const (
	weftMark          = "\x00weft"
	markBidirectional = 1
	markReversed      = 2
	markCM            = 4
)

func (s *Settings) marks() byte {
	return byte(markBidirectional*bit(s.Bidirectional) | markReversed*bit(s.Reversed) | markCM*bit(s.CM))
}

// agreement holds what the two ends settle in the handshake, before they create their QPs.
type agreement struct {
	peerIsWeft bool
	wideQPInfo bool // The peer's binary description of a QP has 64 bytes, and not 56.

	negotiated   bool
	peerGigabits bool     // The unit of the peer's rows, if it has negotiated.
	followed     []string // The differences in which this server has taken its client's settings.

	cycle, line int   // perftest's cycle buffer and cache line sizes; see offsetCycle.
	mtu         int32 // An enum ibv_mtu.
}

func mtuBytes(code int32) int { return 128 << code }

// handshake makes the first exchanges on a control connection. mtu is the largest that this end accepts, and
// reads is its device's limit on outstanding reads. For UD, it lowers s.Size to the MTU. A server may replace s
// with settings that follow its client's.
func handshake(c *control, s *Settings, mtu int32, reads int) (t agreement, err error) {
	version, marks, err := t.exchangeVersions(c, s)
	if err != nil {
		return t, err
	}
	if s.Validate && !t.peerIsWeft {
		return t, errCannotValidate
	}
	t.cycle, err = exchangeSize(c, "the size of a page", os.Getpagesize(), 1<<26)
	if err != nil {
		return t, err
	}
	if err := s.checkPageSize(t.cycle); err != nil {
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
	t.wideQPInfo = t.peerIsWeft || version >= firstWideQPInfo
	var differences []string
	if t.peerIsWeft && marks&markReversed != s.marks()&markReversed {
		differences = append(differences, differs("--reversed", onOff(s.Reversed), onOff(!s.Reversed)))
	}
	if t.peerIsWeft && marks&markCM != s.marks()&markCM {
		differences = append(differences, differs("-R", onOff(s.CM), onOff(!s.CM)))
	}
	// Version 6.28 negotiates whichever version its peer announces.
	if t.peerIsWeft || version == firstNegotiator || version > firstNegotiator && s.Negotiation != NoNegotiation {
		bidirectional := s.Bidirectional // perftest does not say.
		if t.peerIsWeft {
			bidirectional = marks&markBidirectional != 0
		}
		more, err := t.negotiate(c, s, version, reads, bidirectional)
		if err != nil {
			return t, err
		}
		differences = append(more, differences...)
	}
	return t, mismatch(differences)
}

func (t *agreement) exchangeVersions(c *control, s *Settings) (version float64, marks byte, err error) {
	mine := make([]byte, 16)
	announced := WireVersion
	if s.Negotiation == NoNegotiation {
		announced = noNegotiationVersion
	}
	mine[copy(mine, announced+weftMark)] = s.marks()
	theirs, err := c.exchange(step{what: "versions"}, mine)
	if errors.As(err, new(outOfStepError)) {
		return 0, 0, errors.New("the peer is not perftest, or was given --dont_xchg_versions: " +
			"it did not begin with a version")
	} else if err != nil {
		return 0, 0, err
	}
	if s.client() && string(theirs) == needsCredentials {
		return 0, 0, errors.New("the server has a secret or TLS, and this end has none; " +
			"give it the same WEFT_SECRET, or WEFT_TLS_CERT and its like")
	}
	text, _, _ := bytes.Cut(theirs, []byte{0})
	version, err = strconv.ParseFloat(string(text), 64)
	if err != nil || !(version < 1000) {
		return 0, 0, fmt.Errorf("the peer is not perftest: it began with %q, and not with a version", theirs)
	}
	if version < oldestVersion {
		return 0, 0, fmt.Errorf("the peer is perftest %s, and must be %.2f or later", text, oldestVersion)
	}
	flags, marked := bytes.CutPrefix(theirs[len(text):], []byte(weftMark))
	t.peerIsWeft = marked && len(flags) > 0
	if t.peerIsWeft {
		marks = flags[0]
	}
	return version, marks, nil
}

// exchangeSize exchanges a size that must be a power of two, and returns the larger of the two ends' values.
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
