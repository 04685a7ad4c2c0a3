package wire

import (
	"bytes"
	"errors"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"unicode"
)

func TestHelloIsFixed(t *testing.T) {
	r := Record{Hello: &Hello{
		OldestVersion: 1, NewestVersion: 2, Offers: []Offer{{Name: "shm", Missing: "no"}, {Name: "tcp"}},
		Window: Credits{3, 4}, PeerTimeoutMS: 5,
	}}
	want := "\x89WEFT\n\x9f\x00" + `{"hello":{"oldest_version":1,"newest_version":2,` +
		`"offers":[{"name":"shm","missing":"no"},{"name":"tcp"}],"window":{"messages":3,"bytes":4},"peer_timeout_ms":5}}`
	var out bytes.Buffer
	if err := WriteRecord(&out, r); err != nil || out.String() != want {
		t.Errorf("a hello is %q, %v", out.String(), err)
	}
	out.WriteString("next")
	got, err := ReadRecord(iotest.OneByteReader(&out))
	if err != nil || !reflect.DeepEqual(got, r) || out.String() != "next" {
		t.Errorf("it reads as %+v, %v, and leaves %q", got, err, out.String())
	}
}

func TestRecordsAreFixed(t *testing.T) {
	const hello = `{"hello":{"oldest_version":0,"newest_version":0,"features":5,"offers":null,` +
		`"window":{"messages":0,"bytes":0},"peer_timeout_ms":0,"cleartext":true}}`
	for want, r := range map[string]Record{
		`{}`: {},
		`{"opening":{"version":1,"secret":true,"tls":true}}`: {Opening: &Opening{Version: 1, Secret: true, TLS: true}},
		`{"token":"AQL/"}`: {Token: []byte{1, 2, 255}},
		`{"failure":"no","cause":"limit","final":true}`: {Failure: "no", Cause: CauseLimit, Final: true},
		`{"cause":"credentials"}`:                       {Cause: CauseCredentials},
		hello:                                           {Hello: &Hello{Features: 5, Cleartext: true}},
	} {
		var out strings.Builder
		err := WriteRecord(&out, r)
		if err != nil || out.String() != "\x89WEFT\n"+string([]byte{byte(len(want)), 0})+want {
			t.Errorf("%s is written as %q, %v", want, out.String(), err)
		}
	}
	if MaxRecord != 16<<10 || OldestVersion != 2 {
		t.Errorf("MaxRecord is %d, and OldestVersion %d", MaxRecord, OldestVersion)
	}
}

func TestForeignProtocolIsKnownByItsFirstByte(t *testing.T) {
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
