package ofi

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

func FuzzToken(f *testing.F) {
	for _, seed := range []string{"efa\x0012345678address", "efa\x001234567", "efa", "\x1b[2J\x0012345678"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, token []byte) {
		share, address, err := parseToken(token, "efa")
		testtext.Printable(t, err)
		again := append(binary.LittleEndian.AppendUint64([]byte("efa\x00"), share), address...)
		if err == nil && !bytes.Equal(again, token) {
			t.Fatalf("%q was read as %q", token, again)
		}
	})
}
