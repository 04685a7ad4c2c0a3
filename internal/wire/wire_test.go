package wire

import (
	"bytes"
	"errors"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"unicode"

	"github.com/weftcomm/weft/internal/mem"
)

// These bytes are protocol version 1. Peers of every release depend on them.
func TestEncodingIsFixed(t *testing.T) {
	h := Header{Kind: Data, Seq: 0x04030201, A: 0x1817161514131211, B: 0x21}
	want := "\x05\x56\x34\x12\x01\x02\x03\x04\x11\x12\x13\x14\x15\x16\x17\x18\x21\x00\x00\x00\x00\x00\x00\x00"
	if got := AppendHeader(nil, h, 0x123456); string(got) != want {
		t.Errorf("a header is %q", got)
	}
	if got, n := ParseHeader([]byte(want)); got != h || n != 0x123456 {
		t.Errorf("it parses as %+v with %d bytes", got, n)
	}
	for i, k := range []Kind{Eager, EagerSync, Announce, Accept, Data, Withdraw, Decline, Credit, Flush, Flushed, Closing, Fin, Supply,
		Attach, Attached, Detach, Revoke, Put, Spans, Write, Read, Atomic, Fetched, Refuse, Nudge,
		Active, ActiveAnnounce, ActiveCredit, Unhandled, StreamCredit, StreamEnd} {
		if int(k) != i+1 {
			t.Errorf("kind %d has become %d", i+1, k)
		}
	}

	o := Operation{Atomic: mem.Atomic{Op: mem.Xor, Size: 4, Value: 1, Compare: 2}, Fetch: true, Guard: 3}
	const zeros = "\x00\x00\x00\x00\x00\x00\x00"
	want = "\x06\x04\x01\x00\x00\x00\x00\x00\x01" + zeros + "\x02" + zeros + "\x03" + zeros
	if got, ok := ParseOperation([]byte(want)); string(AppendOperation(nil, o)) != want || got != o || !ok {
		t.Errorf("an operation is %q, and parses as %+v", AppendOperation(nil, o), got)
	}
	if g := (Grant{Unshared, CanRead | CanAtomic, 9}); g.Word() != 0x0305000000000009 || ParseGrant(g.Word()) != g {
		t.Errorf("a grant is %#x", g.Word())
	}
	if got := AppendSpan(nil, Span{1, 2}); string(got) != "\x01"+zeros+"\x02"+zeros || Pair(1, 2) != 0x200000001 {
		t.Errorf("a span is %q, and a pair %#x", got, Pair(1, 2))
	}

	r := Record{Hello: &Hello{1, 2, []Offer{{"shm", "no"}, {"tcp", ""}}, Window{3, 4}, 5, false}}
	want = "\x89WEFT\n\x9f\x00" + `{"hello":{"oldest_version":1,"newest_version":2,"offers":[{"name":"shm","missing":"no"},{"name":"tcp"}],"window":{"messages":3,"bytes":4},"peer_timeout_ms":5}}`
	var out bytes.Buffer
	if err := WriteRecord(&out, r); err != nil || out.String() != want {
		t.Errorf("a hello is %q, %v", out.String(), err)
	}
	out.WriteString("next")
	if got, err := ReadRecord(iotest.OneByteReader(&out)); err != nil || !reflect.DeepEqual(got, r) || out.String() != "next" {
		t.Errorf("it reads as %+v, %v, and leaves %q", got, err, out.String())
	}
}

func TestStrangerIsKnownByItsFirstByte(t *testing.T) {
	if _, err := ReadRecord(strings.NewReader("G")); !errors.Is(err, ErrForeign) {
		t.Fatal(err)
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(`{"failure":"a\u001b[2J\nb","later":1}`), []byte{})
	f.Add([]byte(`{"hello":{"offers":[{"name":"\u0007"}]}}`), []byte(magic+"\xff\xff"))
	f.Fuzz(func(t *testing.T, body, raw []byte) {
		framed := append([]byte(magic), byte(len(body)), byte(len(body)>>8))
		for _, input := range [][]byte{append(framed, body...), raw} {
			r, err := ReadRecord(bytes.NewReader(input))
			text := r.Failure
			if err != nil {
				text = err.Error()
			} else if r.Hello != nil {
				for _, o := range r.Hello.Offers {
					text += o.Name + o.Missing
				}
			}
			if strings.ContainsFunc(text, unicode.IsControl) {
				t.Fatalf("the peer's text %q would reach a terminal", text)
			}
		}
	})
}
