package wire

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// The protocol versions that this build speaks.
const (
	OldestVersion = 2
	NewestVersion = 2
)

// Features has a bit for each optional part of the protocol. A connection has those
// that both hellos name, so a side ignores the bits that it does not know.
type Features uint64

// KnownFeatures are those that this build has. Version 2 defines none yet.
const KnownFeatures Features = 0

// MaxRecord is the largest body of a handshake record.
const MaxRecord = 16 << 10

// magic opens every record. No text protocol starts with its first byte.
const magic = "\x89WEFT\n"

// OpensRecord reports whether a record can begin with this byte.
func OpensRecord(first byte) bool { return first == magic[0] }

// ErrForeign means that the other end speaks some other protocol.
var ErrForeign = errors.New("the other end does not speak Weft's protocol")

// Record is one turn of the handshake. Readers ignore fields that they do not
// know, so a later version may add some.
type Record struct {
	Opening *Opening `json:"opening,omitempty"`
	Hello   *Hello   `json:"hello,omitempty"`
	Stripe  *Stripe  `json:"stripe,omitempty"`

	// Token carries what one transport's setup needs to tell the other side.
	Token []byte `json:"token,omitempty"`

	// Failure says why this step failed on the writer's side.
	Failure string `json:"failure,omitempty"`

	// Cause is the kind of the Failure. A Final one always has it.
	Cause Cause `json:"cause,omitempty"`

	// Final says that the Failure ends the handshake, and not just one transport's attempt.
	Final bool `json:"final,omitempty"`
}

// Cause lets the reader of a failure give an error of the same kind as its writer's.
type Cause string

// The causes. One that the reader does not know counts as CauseOther.
const (
	CauseCredentials Cause = "credentials" // The writer does not admit the reader.
	CauseLimit       Cause = "limit"       // The writer is short of something, and may not be later.
	CauseOther       Cause = "other"
)

// Opening is the only record that a side with credentials sends in the clear. It says which kinds it has.
type Opening struct {
	Version int  `json:"version"`
	Secret  bool `json:"secret,omitempty"`
	TLS     bool `json:"tls,omitempty"`
}

// Hello is what each side says first, once any credentials have passed.
type Hello struct {
	OldestVersion int      `json:"oldest_version"`
	NewestVersion int      `json:"newest_version"`
	Features      Features `json:"features,omitempty"`
	Offers        []Offer  `json:"offers"`
	Window        Credits  `json:"window"`
	PeerTimeoutMS int64    `json:"peer_timeout_ms"`
	UnixMS        int64    `json:"unix_ms,omitempty"` // The writer's clock, for the stamps of its calls.

	// Cleartext says that the writer does without encrypted data, if the reader does too.
	Cleartext bool `json:"cleartext,omitempty"`

	Striping Striping `json:"striping,omitzero"`
}

// Striping is what a hello says about further TCP connections for large messages.
type Striping struct {
	Stripes int    `json:"stripes,omitempty"` // The writer's setting, or 0 if it has none.
	Route   string `json:"route"`             // "DIALLER>LISTENER", the addresses as the writer sees them.
	Secret  []byte `json:"secret,omitempty"`  // Only the listener sends one.
}

// Stripe is the first record of such a connection, in place of an opening or a hello. The answer has only a Proof.
type Stripe struct {
	ID         []byte `json:"id,omitempty"`
	Generation uint32 `json:"generation,omitempty"`
	Index      int    `json:"index,omitempty"`
	Proof      []byte `json:"proof"`
}

// Offer names a transport that the writer can use, or says why it cannot.
type Offer struct {
	Name    string `json:"name"`
	Missing string `json:"missing,omitempty"`
	Cause   Cause  `json:"cause,omitempty"` // The kind of failure that Missing describes.
}

// Credits is an amount of credit: unmatched messages, and the bytes of the
// eager ones among them.
type Credits struct {
	Messages int64 `json:"messages"`
	Bytes    int64 `json:"bytes"`
}

// WriteRecord sends r in one write.
func WriteRecord(w io.Writer, r Record) error {
	body, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if len(body) > MaxRecord {
		return fmt.Errorf("handshake record of %d bytes is over the limit of %d", len(body), MaxRecord)
	}
	out := binary.LittleEndian.AppendUint16([]byte(magic), uint16(len(body)))
	_, err = w.Write(append(out, body...))
	return err
}

// ReadRecord reads one record and not a byte more. Its text is safe to print.
func ReadRecord(r io.Reader) (Record, error) {
	var head [len(magic) + 2]byte
	for have := 0; have < len(head); {
		n, err := r.Read(head[have:])
		have += n
		// Check each piece as it comes, since a client of another protocol may be waiting for an answer.
		if seen := min(have, len(magic)); string(head[:seen]) != magic[:seen] {
			return Record{}, ErrForeign
		}
		if err != nil && have < len(head) {
			return Record{}, err
		}
	}
	size := int(binary.LittleEndian.Uint16(head[len(magic):]))
	if size > MaxRecord {
		return Record{}, fmt.Errorf("handshake record of %d bytes is over the limit of %d", size, MaxRecord)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return Record{}, err
	}
	var rec Record
	if err := json.Unmarshal(body, &rec); err != nil {
		return Record{}, fmt.Errorf("malformed handshake record: %s", Printable(err.Error()))
	}
	rec.Failure = Printable(rec.Failure)
	if rec.Hello != nil {
		for i, o := range rec.Hello.Offers {
			rec.Hello.Offers[i] = Offer{Name: Printable(o.Name), Missing: Printable(o.Missing), Cause: o.Cause}
		}
	}
	return rec, nil
}
