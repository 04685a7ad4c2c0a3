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
		if s, ok := ParsePeerStatus(p); ok && (!bytes.HasPrefix(p, AppendPeerStatus(nil, s)) || len(s.Oldest) > ReportPatterns) {
			t.Fatalf("%x is read as %+v", p, s)
		}
		p = append(bytes.Clone(p), make([]byte, HeaderSize)...)
		h, length := ParseHeader(p)
		if length < 0 || length > MaxPayload || !bytes.HasPrefix(p, AppendHeader(nil, h, length)) {
			t.Fatalf("%x is read as %+v with %d bytes", p, h, length)
		}
		s := ParseSpan(p)
		if slot, offset := s.Shared(); !bytes.HasPrefix(p, AppendSpan(nil, s)) || SharedSpan(slot, offset, int(s.Len)) != s || slot < 0 || offset < 0 {
			t.Fatalf("%x is read as %+v", p, s)
		}
		if g := ParseGrant(h.A); g.Size < 0 || g.Word() != h.A {
			t.Fatalf("%x is read as %+v", h.A, g)
		}
	})
}
