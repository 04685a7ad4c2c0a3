package auth

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"testing"
)

// This side opens records as docs/dev/protocol.md says, with none of the package's constants.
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
			block := must(aes.NewCipher(must(hkdf.Expand(sha256.New, secret, "\x00\x10\x09tls13 key\x00", 16))))
			aead := must(cipher.NewGCM(block))
			for seq := range byte(perKey) {
				want := fmt.Sprint(key, seq)
				record := must(ciphers.Out.Seal(make([]byte, 0, 100), []byte(want)))
				nonce := must(hkdf.Expand(sha256.New, secret, "\x00\x0c\x08tls13 iv\x00", 12))
				nonce[11] ^= seq
				got, err := aead.Open(nil, nonce, record[5:], record[:5])
				if err != nil || string(got) != want || string(record[:5]) != "\x17\x03\x03\x00\x13" {
					t.Fatalf("%s: record %d of key %d is %x: %v", label, seq, key, record, err)
				}
			}
			secret = must(hkdf.Expand(sha256.New, secret, "\x00\x20\x11tls13 traffic upd\x00", 32))
		}
	}
	if RecordsPerKey != 1<<24 || MaxPlaintext != 1<<14 {
		t.Errorf("a key seals %d records of %d bytes", RecordsPerKey, MaxPlaintext)
	}
}

// The values are the server's handshake secret, key and IV of RFC 8448, section 3.
func TestKeysAreDerivedAsInTLS13(t *testing.T) {
	var c Cipher
	c.recordsPerKey = RecordsPerKey
	err := c.install(must(hex.DecodeString("b67b7d690cc16c4e75e54213cb2d37b4e9c912bcded9105d42befd59d391ad38")))
	if err != nil {
		t.Fatal(err)
	}
	key := must(hex.DecodeString("3fce516009c21727d0f2e4e86ee403bc"))
	iv := must(hex.DecodeString("5d313eb2671276ee13000b30"))
	record := must(c.Seal(make([]byte, 0, 100), []byte("data")))
	got, err := must(cipher.NewGCM(must(aes.NewCipher(key)))).Open(nil, iv, record[HeaderSize:], record[:HeaderSize])
	if err != nil || string(got) != "data" {
		t.Errorf("the record opens as %q: %v", got, err)
	}
}
