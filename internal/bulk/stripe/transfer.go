package stripe

import "github.com/weftcomm/weft/internal/transport"

// transfer is one OpSend or OpRecv.
type transfer struct {
	set    *set
	opcode transport.Opcode
	serial uint32
	slot   int

	// buf is nil for a send that only makes the peer's receive fail.
	buf []byte

	// Each stripe has one of parts, which that stripe's lock guards. The Mover's lock guards the rest.
	parts   [MaxStripes]part
	pending uint32 // It has a bit for each stripe whose part is not done.
	refused bool
}

// part is the range of a transfer's bytes that one stripe has yet to move.
type part struct{ from, to int }

func (p part) len() int { return p.to - p.from }

// partAlignment keeps the parts on whole pages of a buffer that starts on one.
const partAlignment = 4096

// cut shares size bytes out among the stripes. Both sides come to the same parts, of which some may be empty.
func (t *transfer) cut(size, stripes int) {
	pages := (size + partAlignment - 1) / partAlignment
	each := (pages + stripes - 1) / stripes * partAlignment
	for i := 0; i*each < size; i++ {
		t.parts[i] = part{i * each, min((i+1)*each, size)}
		t.pending |= 1 << i
	}
}

// waitsFor reports whether the stripe with that index has yet to finish its part. The caller holds the Mover's lock.
func (t *transfer) waitsFor(index int) bool { return t.pending&(1<<index) != 0 }
