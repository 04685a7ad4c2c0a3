package auth

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"testing"
)

// This side opens records as docs/protocol.md says, with none of the package's constants.
func TestRecordsAndTheRenewalOfKeysAreFixed(t *testing.T) {
	const perKey = 4
	c := must(New(sharedSecret, nil))
	near, far := connected(t)
	answered := start(func() (*Session, error) { return c.Answer(t.Context(), far) })
	dialler := must(c.Dial(t.Context(), near, ""))
	listener := must(answered())
	senders := map[string]*Session{"EXPORTER-weft dialler data": dialler, "EXPORTER-weft listener data": listener}
	for label, s := range senders {
		ciphers := must(s.Ciphers(s == dialler, perKey))
		state := listener.tls.ConnectionState()
		secret := must(state.ExportKeyingMaterial(label, nil, 32))
		for key := range 3 {
			aead := must(cipher.NewGCM(must(aes.NewCipher(must(hkdf.Expand(sha256.New, secret, "weft key", 16))))))
			for seq := range byte(perKey) {
				want := fmt.Sprint(key, seq)
				record := must(ciphers.Out.Seal(make([]byte, 0, 100), []byte(want)))
				nonce := must(hkdf.Expand(sha256.New, secret, "weft iv", 12))
				nonce[11] ^= seq
				got, err := aead.Open(nil, nonce, record[5:], record[:5])
				if err != nil || string(got) != want || string(record[:5]) != "\x17\x03\x03\x00\x13" {
					t.Fatalf("%s: record %d of key %d is %x: %v", label, seq, key, record, err)
				}
			}
			secret = must(hkdf.Expand(sha256.New, secret, "weft traffic upd", 32))
		}
	}
	if RecordsPerKey != 1<<24 || MaxPlaintext != 1<<14 {
		t.Errorf("a key seals %d records of %d bytes", RecordsPerKey, MaxPlaintext)
	}
}
