package perftest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"
)

// queueKey is that of perftest's UD queues.
const queueKey = 0x11111111

// record describes a QP to the peer.
type record struct {
	LID     uint16
	Reads   uint16
	QP, PSN uint32
	Key     uint32
	Address uint64 // of its target
	GID     [16]byte
}

// The lengths of a record as text.
const (
	byLID = 59
	byGID = 108
)

func (r record) text(withGID bool) []byte {
	p := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", r.LID, r.Reads, r.QP, r.PSN, r.Key, r.Address)
	if !withGID {
		return append(p, "00000000\x00"...)
	}
	for _, b := range r.GID {
		p = fmt.Appendf(p, "%02x:", b)
	}
	return append(p, "00000000:\x00"...)
}

// parseRecord reads byLID or byGID bytes.
func parseRecord(p []byte) (r record, err error) {
	rest := string(p)
	field := func(digits int) uint64 {
		text, after, found := strings.Cut(rest, ":")
		n, bad := strconv.ParseUint(text, 16, 64)
		rest = after
		if !found || bad != nil || len(text) != digits {
			err = fmt.Errorf("the peer sent %q, which describes no queue pair; %s", p, sameFlags)
		}
		return n
	}
	r = record{LID: uint16(field(4)), Reads: uint16(field(4)), QP: uint32(field(6)), PSN: uint32(field(6)), Key: uint32(field(8)), Address: field(16)}
	for i := 0; len(p) == byGID && i < len(r.GID); i++ {
		r.GID[i] = byte(field(2))
	}
	return r, err
}

// exchangeText exchanges records over a socket.
func exchangeText(c *control, s step, mine record, withGID bool) (record, error) {
	text := mine.text(withGID)
	message, err := c.exchange(s, text)
	if e, ok := errors.AsType[outOfStepError](err); ok && e.got+e.want == byLID+byGID {
		return record{}, mismatch([]string{differs("the use of a GID (-x)", onOff(withGID), onOff(!withGID))})
	} else if err != nil {
		return record{}, err
	}
	return parseRecord(message[:len(text)])
}

// binaryRecord is a record as -R carries it, big-endian.
type binaryRecord struct {
	LID, Reads, QP, PSN, Key uint32
	_                        uint32
	Address                  uint64
	GID                      [16]byte
	_                        [2]uint32
}

func exchangeBinary(c *control, s step, mine record) (record, error) {
	b := binaryRecord{LID: uint32(mine.LID), Reads: uint32(mine.Reads), QP: mine.QP, PSN: mine.PSN, Key: mine.Key, Address: mine.Address, GID: mine.GID}
	message, _ := binary.Append(nil, binary.BigEndian, b) // its size is fixed
	message, err := c.exchange(s, message)
	if err == nil {
		_, err = binary.Decode(message, binary.BigEndian, &b)
	}
	return record{uint16(b.LID), uint16(b.Reads), b.QP, b.PSN, b.Key, b.Address, b.GID}, err
}

// port says where the QP is.
func (r record) port(byGID bool) string {
	if byGID {
		return netip.AddrFrom16(r.GID).Unmap().String()
	}
	return fmt.Sprintf("LID %d", r.LID)
}

// figures is a bandwidth row as the ends tell each other. The rates are in the sender's units.
type figures struct {
	size, iterations    uint64
	peak, average, mpps float64
}

func exchangeFigures(c *control, busy time.Duration, mine figures) (figures, error) {
	words := [...]uint64{mine.size, mine.iterations, math.Float64bits(mine.peak), math.Float64bits(mine.average), math.Float64bits(mine.mpps)}
	for i, word := range words {
		message, err := c.exchange(step{what: "results", busy: busy}, binary.BigEndian.AppendUint64(nil, word))
		if err != nil {
			return figures{}, err
		}
		words[i] = binary.BigEndian.Uint64(message)
	}
	return figures{words[0], words[1], math.Float64frombits(words[2]), math.Float64frombits(words[3]), math.Float64frombits(words[4])}, nil
}
