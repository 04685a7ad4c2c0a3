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

// offersNegotiation is false with -R, since it is not known how perftest carries the record there.
func (s *Settings) offersNegotiation() bool { return s.Negotiation != NoNegotiation && !s.CM }

const (
	shortOffer, longOffer = 312, 320

	// readsAt is the offset in the record of the device's max_qp_rd_atom, which is in the host's byte order.
	readsAt = 224

	iterationsAt = 40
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
		Size: uint64(s.Size), Iterations: uint64(s.offeredIterations), Pairs: uint32(s.Pairs),
		Seconds: cmp.Or(uint32(s.Duration/time.Second), 5), CM: bit(s.CM),
	}
	if s.Immediate {
		o.Verb = writeImmediate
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
		{"-R", onOff(o.CM != 0)},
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

// negotiate exchanges the settings, and returns a phrase for each that differs. A server answers with a record
// of the length that the client has sent.
func negotiate(c *control, s *Settings, version float64, reads int) (differences []string, err error) {
	mine := s.offer()
	record := make([]byte, longOffer)
	_, _ = binary.Encode(record, binary.BigEndian, mine) // The record is long enough.
	binary.NativeEndian.PutUint32(record[readsAt:], uint32(max(reads, 1)))
	if s.client() && s.Negotiation == ShortNegotiation {
		record = record[:shortOffer]
	}
	settings := step{what: "settings", slack: longOffer - shortOffer}
	message, err := c.exchangeFunc(settings, shortOffer, func(theirs []byte) []byte {
		if s.Infinite && theirs != nil {
			// The iterations have no effect in an endless run, so the server repeats the client's.
			copy(record[iterationsAt:][:8], theirs[iterationsAt:])
		}
		return record[:cmp.Or(len(theirs), len(record))]
	})
	switch {
	case s.client() && len(record) == shortOffer && (errors.Is(err, errGone) || len(message) == longOffer):
		return nil, errors.New("the server did not take the short record of settings; leave --negotiation out")
	case err != nil:
		return nil, err
	case s.client() && len(message) < len(record):
		return nil, errors.New("the server's perftest was built without mlx5's direct verbs; " +
			"start it again, and give this end --negotiation=short")
	}
	var theirs offer
	_, _ = binary.Decode(message, binary.BigEndian, &theirs) // exchangeFunc has checked the length.
	if version == firstNegotiator {
		theirs.Validate = 0 // In that version, the field is padding.
	}
	there := theirs.words()
	for i, here := range mine.words() {
		if here != there[i] {
			differences = append(differences, differs(here.name, here.value, there[i].value))
		}
	}
	return differences, nil
}

// fitDatagram lowers the size to the MTU, for UD.
func (s *Settings) fitDatagram(mtu int) {
	if s.Service == ibverbs.UD {
		s.Size = min(s.Size, mtu)
	}
}
