package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"testing"

	"github.com/weftcomm/weft/internal/wire"
)

// This side proves the secret as docs/dev/protocol.md says, with none of the package's constants.
func TestProofIsFixed(t *testing.T) {
	near, far := connected(t)
	answered := start(func() (*Session, error) { return must(New(sharedSecret, nil)).Answer(t.Context(), far) })
	conn := withoutProof(near, true)
	if err := conn.Handshake(); err != nil {
		t.Fatal(err)
	}
	const key = "647c2677101da2b16ef3fedcfbc57ec15b3879e8d03d847637bf0ae84c38316e"
	proof := func(role string) []byte {
		state := conn.ConnectionState()
		mac := hmac.New(sha256.New, must(hex.DecodeString(key)))
		mac.Write(append([]byte(role), must(state.ExportKeyingMaterial("EXPORTER-Channel-Binding", nil, 32))...))
		return mac.Sum(nil)
	}
	if err := wire.WriteRecord(conn, wire.Record{Token: proof("weft dialler")}); err != nil {
		t.Fatal(err)
	}
	answer := must(wire.ReadRecord(conn))
	if _, err := answered(); err != nil || !hmac.Equal(answer.Token, proof("weft listener")) {
		t.Errorf("the listener answered %+v: %v", answer, err)
	}
}
