package perftest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// queueKey is the Q_Key of perftest's UD QPs.
const queueKey = 0x11111111

// qpInfo describes a QP to the peer, as perftest's struct pingpong_dest does.
type qpInfo struct {
	LID     uint16
	Reads   uint16
	QP, PSN uint32
	Key     uint32
	Address uint64 // The address of the QP's target slot, for which Key is the rkey.
	GID     [16]byte
	SRQ     uint32 // With XRC, the number of the shared receive queue that requests must name.
}

// These are the lengths of a qpInfo as text, without a GID and with one.
const (
	textLenWithLID = 59
	textLenWithGID = 108
)

func (r qpInfo) text(withGID bool) []byte {
	p := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", r.LID, r.Reads, r.QP, r.PSN, r.Key, r.Address)
	if !withGID {
		return fmt.Appendf(p, "%08x\x00", r.SRQ)
	}
	for _, b := range r.GID {
		p = fmt.Appendf(p, "%02x:", b)
	}
	return fmt.Appendf(p, "%08x:\x00", r.SRQ)
}

// parseQPInfo parses a text of textLenWithLID or textLenWithGID bytes.
func parseQPInfo(p []byte) (r qpInfo, err error) {
	rest := strings.Replace(string(p), "\x00", ":", 1) // Without a GID, only the NUL ends the last field.
	field := func(digits int) uint64 {
		text, after, found := strings.Cut(rest, ":")
		n, bad := strconv.ParseUint(text, 16, 64)
		rest = after
		if !found || bad != nil || len(text) != digits {
			err = fmt.Errorf("the peer sent %q, which describes no queue pair; %s", p, sameFlags)
		}
		return n
	}
	r = qpInfo{
		LID: uint16(field(4)), Reads: uint16(field(4)), QP: uint32(field(6)), PSN: uint32(field(6)),
		Key: uint32(field(8)), Address: field(16),
	}
	for i := 0; len(p) == textLenWithGID && i < len(r.GID); i++ {
		r.GID[i] = byte(field(2))
	}
	r.SRQ = uint32(field(8))
	return r, err
}

// exchangeText exchanges descriptions of QPs in the text form that TCP carries.
func exchangeText(c *control, s step, mine qpInfo, withGID bool) (qpInfo, error) {
	text := mine.text(withGID)
	message, err := c.exchange(s, text)
	if e, ok := errors.AsType[outOfStepError](err); ok && e.got+e.want == textLenWithLID+textLenWithGID {
		return qpInfo{}, mismatch([]string{differs("the use of a GID (-x)", onOff(withGID), onOff(!withGID))})
	} else if err != nil {
		return qpInfo{}, err
	}
	return parseQPInfo(message[:len(text)])
}

// binaryQPInfo is a qpInfo in the big-endian form that -R and -z carry.
type binaryQPInfo struct {
	LID, Reads, QP, PSN, Key uint32
	_                        uint32
	Address                  uint64
	GID                      [16]byte
	SRQ                      uint32
	_                        uint32
}

// The wide form of binaryQPInfo has a second address after the first, which only --data_validation uses.
const secondAddressAt, secondAddressLen = 32, 8

func exchangeBinary(c *control, s step, mine qpInfo, wide bool) (qpInfo, error) {
	b := binaryQPInfo{
		LID: uint32(mine.LID), Reads: uint32(mine.Reads), QP: mine.QP, PSN: mine.PSN,
		Key: mine.Key, Address: mine.Address, GID: mine.GID, SRQ: mine.SRQ,
	}
	message, _ := binary.Append(nil, binary.BigEndian, b) // It cannot fail on a type of fixed size.
	if wide {
		message = slices.Insert(message, secondAddressAt, make([]byte, secondAddressLen)...)
	}
	message, err := c.exchange(s, message)
	if err == nil && wide {
		message = slices.Delete(message, secondAddressAt, secondAddressAt+secondAddressLen)
	}
	if err == nil {
		_, err = binary.Decode(message, binary.BigEndian, &b)
	}
	return qpInfo{uint16(b.LID), uint16(b.Reads), b.QP, b.PSN, b.Key, b.Address, b.GID, b.SRQ}, err
}

// port returns the address of the QP's port as text: its GID or its LID.
func (r qpInfo) port(byGID bool) string {
	if byGID {
		return netip.AddrFrom16(r.GID).Unmap().String()
	}
	return fmt.Sprintf("LID %d", r.LID)
}

// figures is a bandwidth row as one end sends it to the other. peak and average are in the sender's unit.
type figures struct {
	size, iterations    uint64
	peak, average, mpps float64

	perPort bool       // The ports' figures are sent too (--report-per-port).
	ports   [4]float64 // The average and the message rate of the first port, and then of the second.
}

func exchangeFigures(c *control, busy time.Duration, mine figures) (figures, error) {
	bits, float := math.Float64bits, math.Float64frombits
	words := []uint64{mine.size, mine.iterations, bits(mine.peak), bits(mine.average), bits(mine.mpps)}
	for i := 0; mine.perPort && i < len(mine.ports); i++ {
		words = append(words, bits(mine.ports[i]))
	}
	for i, word := range words {
		message, err := c.exchange(step{what: "results", busy: busy}, binary.BigEndian.AppendUint64(nil, word))
		if err != nil {
			return figures{}, err
		}
		words[i] = binary.BigEndian.Uint64(message)
	}
	theirs := figures{
		size: words[0], iterations: words[1], peak: float(words[2]), average: float(words[3]), mpps: float(words[4]),
	}
	for i, word := range words[5:] {
		theirs.ports[i] = float(word)
	}
	return theirs, nil
}
