package auth

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
)

// Data travels in records with the header, nonces, keys and key updates of TLS_AES_128_GCM_SHA256
// (RFC 8446, sections 5.2, 5.3, 7.2 and 7.3), from traffic secrets that are exported from the
// handshake. They do not pass through crypto/tls, since that cannot begin a key update.
const (
	// MaxPlaintext is the most data in one record.
	MaxPlaintext = 16 << 10

	// Overhead is how much longer a record is than its data.
	Overhead = HeaderSize + tagSize

	// RecordsPerKey is how many records one key seals. RFC 8446, section 5.5, allows AES-GCM 2^24.5.
	RecordsPerKey = 1 << 24

	keySize   = 16
	nonceSize = 12
	tagSize   = 16

	// recordPrefix is a record's header up to its length, as TLS has it for application data.
	recordPrefix = "\x17\x03\x03"
)

// The labels under which the first traffic secrets are exported.
const (
	diallerLabel  = "EXPORTER-weft dialler data"
	listenerLabel = "EXPORTER-weft listener data"
)

// expandLabel is HKDF-Expand-Label with no context (RFC 8446, section 7.1).
func expandLabel(secret []byte, label string, size int) ([]byte, error) {
	label = "tls13 " + label
	info := binary.BigEndian.AppendUint16(nil, uint16(size))
	info = append(info, byte(len(label)))
	info = append(info, label...)
	info = append(info, 0)
	return hkdf.Expand(sha256.New, secret, string(info), size)
}

// Ciphers protect the two directions of one connection's data.
type Ciphers struct {
	Out, In Cipher
}

// Ciphers returns the ciphers of the side that dialled, or else of the side that listened. Call it only once,
// since a second result would repeat the nonces of the first. Both sides need the same recordsPerKey.
func (s *Session) Ciphers(dialled bool, recordsPerKey uint64) (*Ciphers, error) {
	out, in := listenerLabel, diallerLabel
	if dialled {
		out, in = in, out
	}
	state := s.tls.ConnectionState()
	outSecret, outErr := state.ExportKeyingMaterial(out, nil, sha256.Size)
	inSecret, inErr := state.ExportKeyingMaterial(in, nil, sha256.Size)
	if err := errors.Join(outErr, inErr); err != nil {
		return nil, fmt.Errorf("making the keys for data: %w", err)
	}
	return NewCiphers(outSecret, inSecret, recordsPerKey)
}

// NewCiphers returns the ciphers of two first traffic secrets, which must serve no other connection.
func NewCiphers(out, in []byte, recordsPerKey uint64) (*Ciphers, error) {
	c := &Ciphers{Out: Cipher{recordsPerKey: recordsPerKey}, In: Cipher{recordsPerKey: recordsPerKey}}
	if err := errors.Join(c.Out.install(out), c.In.install(in)); err != nil {
		return nil, fmt.Errorf("making the keys for data: %w", err)
	}
	return c, nil
}

// Cipher seals or opens the records of one direction, in order. Both ends count the records,
// and so move to the next key at the same one without a message.
type Cipher struct {
	recordsPerKey uint64

	secret []byte // The present key, and the next secret, come from it.
	aead   cipher.AEAD
	iv     [nonceSize]byte
	seq    uint64          // It counts the records under the present key.
	nonce  [nonceSize]byte // It is kept here so that no record allocates one.
}

// install begins to use the key of this secret, and forgets the last.
func (c *Cipher) install(secret []byte) error {
	key, err := expandLabel(secret, "key", keySize)
	if err != nil {
		return err
	}
	iv, err := expandLabel(secret, "iv", nonceSize)
	if err != nil {
		return err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return err
	}
	aead, err := cipher.NewGCM(block)
	if err != nil {
		return err
	}
	clear(c.secret)
	c.secret, c.aead, c.iv, c.seq = secret, aead, [nonceSize]byte(iv), 0
	return nil
}

// prepare sets the key and the nonce for the next record.
func (c *Cipher) prepare() error {
	if c.seq == c.recordsPerKey {
		next, err := expandLabel(c.secret, "traffic upd", sha256.Size)
		if err == nil {
			err = c.install(next)
		}
		if err != nil {
			return fmt.Errorf("renewing the key: %w", err)
		}
	}
	c.nonce = c.iv
	low := c.nonce[nonceSize-8:]
	binary.BigEndian.PutUint64(low, binary.BigEndian.Uint64(low)^c.seq)
	return nil
}

// Seal appends a record of 1 to MaxPlaintext bytes to out, which must have room for it.
// The data may already lie in that room, right after the place of the header.
func (c *Cipher) Seal(out, data []byte) ([]byte, error) {
	err := c.prepare()
	if err != nil {
		return out, err
	}
	start := len(out)
	out = append(out, recordPrefix...)
	out = binary.BigEndian.AppendUint16(out, uint16(len(data)+tagSize))
	sealed := c.aead.Seal(out[len(out):], c.nonce[:], data, out[start:])
	c.seq++
	return out[:len(out)+len(sealed)], nil
}

// ValidHeader reports whether Seal could have written this header.
func ValidHeader(header []byte) bool {
	data := RecordSize(header) - Overhead
	return string(header[:len(recordPrefix)]) == recordPrefix && data > 0 && data <= MaxPlaintext
}

// Open decrypts a whole record where it lies, and returns its data.
func (c *Cipher) Open(record []byte) ([]byte, error) {
	err := c.prepare()
	if err != nil {
		return nil, err
	}
	header, body := record[:HeaderSize], record[HeaderSize:]
	data, err := c.aead.Open(body[:0], c.nonce[:], body, header)
	if err != nil {
		return nil, err
	}
	c.seq++
	return data, nil
}
