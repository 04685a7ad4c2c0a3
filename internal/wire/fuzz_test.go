package wire

import (
	"bytes"
	"testing"
)

// Each fixed layout reads as what it is written from.
func FuzzLayouts(f *testing.F) {
	f.Add(AppendOperation(nil, Operation{Fetch: true, Guard: 3}))
	f.Add(append([]byte{1, 8, 1}, make([]byte, OperationSize-3)...))
	f.Fuzz(func(t *testing.T, p []byte) {
		if o, ok := ParseOperation(p); ok && !bytes.Equal(AppendOperation(nil, o), p) {
			t.Fatalf("%x is read as %+v", p, o)
		}
		status, ok := ParsePeerStatus(p)
		if ok && (!bytes.HasPrefix(p, AppendPeerStatus(nil, status)) || len(status.Oldest) > MaxStatusPatterns) {
			t.Fatalf("%x is read as %+v", p, status)
		}
		p = append(bytes.Clone(p), make([]byte, HeaderSize)...)
		h, length := ParseHeader(p)
		if length < 0 || length > MaxPayload || !bytes.HasPrefix(p, AppendHeader(nil, h, length)) {
			t.Fatalf("%x is read as %+v with %d bytes", p, h, length)
		}
		s := ParseSpan(p)
		slot, offset := s.Shared()
		if !bytes.HasPrefix(p, AppendSpan(nil, s)) || SharedSpan(slot, offset, int(s.Len)) != s || min(slot, offset) < 0 {
			t.Fatalf("%x is read as %+v", p, s)
		}
		if g := ParseGrant(h.A); g.Size < 0 || g.Word() != h.A {
			t.Fatalf("%x is read as %+v", h.A, g)
		}
	})
}
