package perftest

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// Negotiation selects the record with which the two ends compare their settings. Its length depends on how
// perftest was built, which perftest does not announce, so a client must choose.
type Negotiation uint8

// The choices.
const (
	LongNegotiation  Negotiation = iota // For a perftest that was built with mlx5's direct verbs.
	ShortNegotiation                    // For a perftest that was built without them.
	NoNegotiation
)

const (
	shortOffer, longOffer = 312, 320

	// readsAt is the offset in the record of the device's max_qp_rd_atom, which is in the host's byte order.
	readsAt = 224

	offeredXRC, offeredSRD = 4, 6 // These are perftest's numbers. Those of RC, UC and UD follow the order of verbs.h.
)

// offer is the start of the negotiation's record, which is big-endian.
type offer struct {
	Method, Service  uint32
	Verb             Verb
	Bandwidth        uint32
	FetchAdd         uint32
	Timed, MiB       uint32
	_                uint32
	Size, Iterations uint64
	Encrypted, Pairs uint32
	Seconds, CM      uint32
	_                uint32
	NoReorder        uint32
	Signed, Validate uint32
}

func bit(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

func (s *Settings) offer() offer {
	o := offer{
		Method: bit(s.All) + 2*bit(s.Infinite), Service: uint32(s.Service - ibverbs.RC), Verb: s.Verb,
		Bandwidth: bit(!s.Latency),
		FetchAdd:  bit(s.Verb == Atomic && !s.CompareSwap), Timed: bit(s.timed()), MiB: bit(!s.Gigabits),
		Size: uint64(s.Size), Iterations: uint64(s.offeredIterations), Pairs: uint32(s.describedPairs()),
		Seconds: cmp.Or(uint32(s.Duration/time.Second), 5), CM: bit(s.CMControl), NoReorder: bit(s.NoReorder),
		Validate: bit(s.Validate),
	}
	if s.Immediate {
		o.Verb = writeImmediate
	}
	if s.SendImmediate {
		o.Verb = sendImmediate
	}
	if s.Service == ibverbs.XRC {
		o.Service = offeredXRC
	}
	if s.Service == ibverbs.SRD {
		o.Service = offeredSRD
	}
	return o
}

// setting is the name and the printed value of a setting that must be the same at both ends.
type setting struct{ name, value string }

func (o offer) words() []setting {
	named := func(i uint32, names ...string) string {
		if int64(i) < int64(len(names)) {
			return names[i]
		}
		return fmt.Sprintf("of kind %d", i)
	}
	length := strconv.FormatUint(o.Iterations, 10) + " iterations"
	if o.Timed != 0 {
		length = strconv.FormatUint(uint64(o.Seconds), 10) + " seconds"
	}
	return []setting{
		{"the verb", o.Verb.String()},
		{"the test", named(o.Bandwidth, "latency", "bandwidth")},
		{"the run (-a, --run_infinitely)", named(o.Method, "of one size", "of all sizes", "without end")},
		{"the connection (-c)", named(o.Service, "RC", "UC", "UD", "raw Ethernet", "XRC", "DC", "SRD")},
		{"the size (-s)", strconv.FormatUint(o.Size, 10)},
		{"the length (-n, -D)", length},
		{"the number of queue pairs (-q)", strconv.FormatUint(uint64(o.Pairs), 10)},
		{"-A CMP_AND_SWAP", onOff(o.Verb == Atomic && o.FetchAdd == 0)},
		{"--report_gbits", onOff(o.MiB == 0)},
		{"-R or -z", onOff(o.CM != 0)},
		{"--aes_xts", onOff(o.Encrypted != 0)},
		{"--no_enhanced_reorder", onOff(o.NoReorder != 0)},
		{"--sig_offload", onOff(o.Signed != 0)},
		{"--data_validation", onOff(o.Validate != 0)},
	}
}

func onOff(set bool) string {
	if set {
		return "on"
	}
	return "off"
}

func differs(name, here, there string) string {
	return fmt.Sprintf("%s is %s here and %s at the peer", name, here, there)
}

func mismatch(differences []string) error {
	if len(differences) == 0 {
		return nil
	}
	return errors.New("the two ends differ: " + strings.Join(differences, "; "))
}

func otherSize[T int | uint64](here int, there T) error {
	return mismatch([]string{differs("the size (-s, -a)", fmt.Sprint(here), fmt.Sprint(there))})
}

// differences returns a phrase for each setting in which the peer's offer differs from o.
func (o offer) differences(theirs offer) (all []string) {
	there := theirs.words()
	for i, here := range o.words() {
		if here != there[i] {
			all = append(all, differs(here.name, here.value, there[i].value))
		}
	}
	return all
}

// decodeOffer reads the start of a record of at least shortOffer bytes.
func decodeOffer(record []byte, version float64) (o offer) {
	_, _ = binary.Decode(record, binary.BigEndian, &o) // The record is long enough.
	if version == firstNegotiator {
		o.Validate = 0 // In that version, the field is padding.
	}
	return o
}

// negotiate exchanges the settings, and returns a phrase for each that differs. A server answers with a record
// of the length that the client has sent. If it can follow the client, it changes s and repeats the client's
// offer, so that neither end finds a difference. bidirectional is the peer's -b.
func (t *agreement) negotiate(c *control, s *Settings, version float64, reads int, bidirectional bool) (
	differences []string, err error,
) {
	mine, length := s.offer(), longOffer
	if s.client() && s.Negotiation == ShortNegotiation {
		length = shortOffer
	}
	settings := step{what: "settings", slack: longOffer - shortOffer}
	message, err := c.exchangeFunc(settings, shortOffer, func(message []byte) []byte {
		if !s.client() {
			length = len(message)
			if theirs := decodeOffer(message, version); t.follow(s, theirs, bidirectional) {
				mine = theirs
			} else if bidirectional != s.Bidirectional {
				differences = []string{differs("-b", onOff(s.Bidirectional), onOff(bidirectional))}
			}
		}
		record := make([]byte, length)
		_, _ = binary.Encode(record, binary.BigEndian, mine) // The record is long enough.
		binary.NativeEndian.PutUint32(record[readsAt:], uint32(max(reads, 1)))
		return record
	})
	// Over RC, a record that is longer than the server's receive breaks the connection.
	tooLong := len(message) < length && (err == nil || s.CMControl && !t.peerIsWeft && errors.Is(err, errGone))
	switch {
	case s.client() && length == shortOffer && (errors.Is(err, errGone) || len(message) == longOffer):
		return nil, errors.New("the server did not take the short record of settings; leave --negotiation out")
	case s.client() && tooLong:
		return nil, errors.New("the server's perftest was built without mlx5's direct verbs; " +
			"start it again, and give this end --negotiation=short")
	case err != nil:
		return nil, err
	}
	theirs := decodeOffer(message, version)
	t.negotiated, t.peerGigabits = true, theirs.MiB == 0
	return append(mine.differences(theirs), differences...), nil
}

// fitDatagram lowers the size to the MTU, for UD.
func (s *Settings) fitDatagram(mtu int) {
	if s.Service == ibverbs.UD {
		s.Size = min(s.Size, mtu)
	}
}
