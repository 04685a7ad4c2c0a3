package perftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// scripted plays perftest: it writes each message whole, and makes one read for each of Weft's.
type scripted struct {
	conn   net.Conn
	client bool
	heard  [][]byte
}

func (p *scripted) exchange(message []byte) bool {
	if p.client {
		_, _ = p.conn.Write(message)
	}
	got := make([]byte, len(message))
	if n, _ := p.conn.Read(got); n != len(got) {
		return false
	}
	p.heard = append(p.heard, got)
	if !p.client {
		_, _ = p.conn.Write(message)
	}
	return true
}

// against runs talk against a scripted peer that sends the messages, and returns what the peer has received.
func against(t *testing.T, s *Settings, messages [][]byte, talk func(*control) error) ([][]byte, error) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	mine, err := net.Dial("tcp", l.Addr().String())
	theirs, other := l.Accept()
	if err != nil || other != nil {
		t.Fatal(err, other)
	}
	peer, done := &scripted{conn: theirs, client: !s.client()}, make(chan struct{})
	go func() {
		defer close(done)
		defer theirs.Close()
		for _, m := range messages {
			if !peer.exchange(m) {
				return
			}
		}
		_, _ = io.Copy(io.Discard, theirs)
	}()
	c := newControl(context.Background(), newSocket(mine.(*net.TCPConn), mine), s)
	err = talk(c)
	c.close()
	<-done
	return peer.heard, err
}

func preamble(version string) [][]byte {
	padded := append([]byte(version), make([]byte, 16-len(version))...)
	return [][]byte{padded, {0, 1, 0, 0}, {0, 0, 0, 128}, []byte("3\x00")}
}

// theirOffer returns the negotiation record of ib_atomic_bw -q 3 -n 700, with the words at some offsets changed.
func theirOffer(size int, changes map[int]uint32) []byte {
	p := make([]byte, size)
	for _, words := range []map[int]uint32{{8: 5, 12: 1, 16: 1, 24: 1, 36: 8, 44: 700, 52: 3, 56: 5}, changes} {
		for at, word := range words {
			binary.BigEndian.PutUint32(p[at:], word)
		}
	}
	binary.NativeEndian.PutUint32(p[224:], 16)
	return p
}

func resolved(t *testing.T, p Program, change func(*Settings)) *Settings {
	t.Helper()
	s := Defaults(p)
	change(&s)
	if err := s.Resolve(); err != nil {
		t.Fatal(err)
	}
	return &s
}

func TestGreetingWithEachVersion(t *testing.T) {
	for _, c := range []struct {
		name, server string
		negotiation  Negotiation
		version      string
		offer        []byte
		want         string
	}{
		{"Debian's", "peer", LongNegotiation, "6.06", nil, ""},
		{"the last without", "", LongNegotiation, "6.27", nil, ""},
		{"a long server", "peer", LongNegotiation, "6.29", theirOffer(320, nil), ""},
		{"a short server", "peer", ShortNegotiation, "6.29", theirOffer(312, nil), ""},
		{"a long client", "", LongNegotiation, "6.30", theirOffer(320, nil), ""},
		{"a short client", "", LongNegotiation, "6.29", theirOffer(312, nil), ""},
		{"off", "peer", NoNegotiation, "6.29", nil, ""},
		{"off, and it insists", "peer", NoNegotiation, "6.28", theirOffer(320, nil), ""},
		{"a short server unawares", "peer", LongNegotiation, "6.29", theirOffer(312, nil), "--negotiation=short"},
		{"a long server unawares", "peer", ShortNegotiation, "6.29", theirOffer(320, nil), "leave --negotiation out"},
		{"other settings", "", LongNegotiation, "6.29",
			theirOffer(320, map[int]uint32{4: 4, 16: 0, 24: 0, 52: 1, 76: 1}),
			"the connection (-c) is RC here and XRC at the peer; " +
				"the number of queue pairs (-q) is 3 here and 1 at the peer; " +
				"-A CMP_AND_SWAP is off here and on at the peer; --report_gbits is off here and on at the peer; " +
				"--data_validation is off here and on at the peer"},
		{"nonsense", "peer", LongNegotiation, "6.29", theirOffer(320, map[int]uint32{0: 1 << 31, 8: 99}), "an unknown verb"},
		{"too old", "", LongNegotiation, "5.60", nil, "must be 5.70 or later"},
		{"no perftest", "", LongNegotiation, "GET / HTTP/1.1\r\n", nil, "the peer is not perftest"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := resolved(t, Program{Verb: Atomic}, func(s *Settings) {
				s.Server, s.Negotiation, s.Pairs, s.Iterations = c.server, c.negotiation, 3, 700
			})
			messages := preamble(c.version)
			if c.offer != nil {
				messages = append(messages, c.offer)
			}
			if c.want == "" {
				messages = append(messages, []byte("next"))
			}
			var got agreement
			heard, err := against(t, s, messages, func(c *control) (err error) {
				got, err = handshake(c, s, 5, 16)
				if err == nil {
					_, err = c.exchange(step{}, []byte("next"))
				}
				return err
			})
			if c.want != "" {
				if err == nil || !strings.Contains(err.Error(), c.want) {
					t.Fatalf("got %v", err)
				}
				return
			}
			if err != nil || got.cycle != 65536 || got.line != 128 || got.mtu != 3 ||
				string(heard[3]) != "5\x00" || string(heard[len(messages)-1]) != "next" {
				t.Fatalf("got %+v, %v, and the peer heard %q", got, err, heard)
			}
			if announced := string(heard[0][:5]); (announced == "6.29\x00") == (c.negotiation == NoNegotiation) {
				t.Errorf("it announced %q", announced)
			}
			if c.offer != nil && !bytes.Equal(heard[4], c.offer) {
				t.Errorf("the offer is\n%x, want\n%x", heard[4], c.offer)
			}
		})
	}
}

func TestOffersOfOtherRuns(t *testing.T) {
	for name, c := range map[string]struct {
		s    *Settings
		want map[int]uint32
	}{
		"-a": {resolved(t, Program{Write, false},
			func(s *Settings) { s.All, s.Immediate, s.Service = true, true, ibverbs.UC }),
			map[int]uint32{0: 1, 4: 1, 8: 3, 16: 0, 36: 8388608, 44: 5000, 52: 1}},
		"-D": {resolved(t, Program{Send, true},
			func(s *Settings) { s.Duration, s.Size, s.Service = 9*time.Second, 5000, ibverbs.UD }),
			map[int]uint32{4: 2, 8: 0, 12: 0, 16: 0, 20: 1, 36: 1024, 44: 0, 52: 1, 56: 9}},
		"-a with UD": {resolved(t, Program{Send, false}, func(s *Settings) { s.All, s.Service = true, ibverbs.UD }),
			map[int]uint32{0: 1, 4: 2, 8: 0, 16: 0, 36: 1024, 44: 1000, 52: 1}},
		"--run_infinitely": {resolved(t, Program{Read, false},
			func(s *Settings) { s.Infinite, s.Gigabits = true, true }),
			map[int]uint32{0: 2, 8: 4, 16: 0, 20: 1, 24: 0, 36: 65536, 44: 1000, 52: 1}},
	} {
		want := theirOffer(320, c.want)
		c.s.Server = "peer"
		heard, err := against(t, c.s, append(preamble("6.29"), want), func(x *control) error {
			_, err := handshake(x, c.s, 5, 16)
			return err
		})
		if err != nil || !bytes.Equal(heard[4], want) {
			t.Errorf("%s: got %v and\n%x, want\n%x", name, err, heard[len(heard)-1], want)
		}
	}
}

func TestAPeerThatMisbehavesIsNamed(t *testing.T) {
	for want, messages := range map[string][][]byte{
		"exchanging versions: the peer said nothing for 50ms":           nil,
		"exchanging the size of a page: the peer said nothing for 50ms": preamble("6.06")[:1],

		"4294967295 as the size of a page": {preamble("6.06")[0], {255, 255, 255, 255}},
		"96 as the size of a cache line":   append(preamble("6.06")[:2], []byte{0, 0, 0, 96}),
		"as its MTU":                       append(preamble("6.06")[:3], []byte("9\x00")),
		"sent 7 bytes where 4 were due":    {preamble("6.06")[0], make([]byte, 7)},
	} {
		s := resolved(t, Program{}, func(*Settings) {})
		_, err := against(t, s, messages, func(c *control) error {
			if strings.Contains(want, "50ms") {
				if len(messages) > 0 {
					_, _, _ = new(agreement).exchangeVersions(c, s)
					c.timeout = 50 * time.Millisecond
					_, err := exchangeSize(c, "the size of a page", 1, 1)
					return err
				}
				c.timeout = 50 * time.Millisecond
			}
			_, err := handshake(c, s, 5, 16)
			return err
		})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestRecordsAsText(t *testing.T) {
	const short = "0001:0010:00012a:abcdef:00001234:00007f0000001000:00000000\x00"
	r := qpInfo{LID: 1, Reads: 16, QP: 0x12a, PSN: 0xabcdef, Key: 0x1234, Address: 0x7f0000001000}
	s := resolved(t, Program{}, func(*Settings) {})
	for message, want := range map[string]string{
		short:                                   "",
		strings.Replace(short, "12a", "12x", 1): "describes no queue pair",
		string(r.text(true)):                    "the use of a GID (-x) is off here and on at the peer",
	} {
		heard, err := against(t, s, [][]byte{[]byte(message)}, func(c *control) error {
			got, err := exchangeText(c, step{}, r, false)
			if err == nil && got != r {
				err = errors.New("another record came")
			}
			return err
		})
		if want == "" && (err != nil || string(heard[0]) != short) ||
			want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("for %q: got %v, and the peer heard %q", message, err, heard)
		}
	}
}

func FuzzRecord(f *testing.F) {
	f.Add(qpInfo{QP: 7, GID: [16]byte{15: 1}}.text(true))
	f.Fuzz(func(t *testing.T, p []byte) {
		p = append(p, make([]byte, textLenWithGID)...)[:textLenWithGID]
		if r, err := parseQPInfo(p); err == nil && !bytes.EqualFold(r.text(true)[:98], p[:98]) {
			t.Errorf("%q was read as %+v", p, r)
		}
	})
}

// A server that follows its client repeats the client's record, since perftest ends at any difference.
func TestServerRepeatsTheOffersThatItCanFollow(t *testing.T) {
	for name, c := range map[string]struct {
		changes    map[int]uint32
		iterations int64
		duration   time.Duration
		refusal    string
	}{
		"another unit":        {changes: map[int]uint32{24: 0, 68: 1}, iterations: 700},
		"another count":       {changes: map[int]uint32{44: 9, 16: 0}, iterations: 9},
		"a duration":          {changes: map[int]uint32{20: 1, 44: 0, 56: 3}, duration: 3 * time.Second},
		"no iterations":       {changes: map[int]uint32{44: 0}, refusal: "the length"},
		"too many iterations": {changes: map[int]uint32{40: 1 << 31}, refusal: "the length"},
		"no seconds":          {changes: map[int]uint32{20: 1, 56: 0}, refusal: "the length"},
		"a larger size":       {changes: map[int]uint32{36: 1 << 30}, refusal: "the size"},
		"no atomic size":      {changes: map[int]uint32{36: 16}, refusal: "the size"},
		"another method":      {changes: map[int]uint32{0: 7}, refusal: "the run"},
		"more queue pairs":    {changes: map[int]uint32{52: 4, 44: 9}, refusal: "queue pairs"},
	} {
		s := resolved(t, Program{Verb: Atomic}, func(s *Settings) { s.Pairs, s.Iterations = 3, 700 })
		theirs := theirOffer(longOffer, c.changes)
		heard, err := against(t, s, append(preamble("6.29"), theirs), func(x *control) error {
			_, err := handshake(x, s, 5, 16)
			return err
		})
		if c.refusal != "" {
			theirs, c.iterations = theirOffer(longOffer, nil), 700
		}
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) ||
			!bytes.Equal(heard[4], theirs) || s.Iterations != c.iterations || s.Duration != c.duration {
			t.Errorf("%s: got %v, %d iterations and %v, and the peer heard\n%x", name, err, s.Iterations, s.Duration, heard[4])
		}
	}
}

func TestServerKeepsNoMoreSamplesThanItsMemoryAllows(t *testing.T) {
	p := Program{Verb: Send, Latency: true}
	for iterations, want := range map[int64]bool{1 << 17: true, 1<<17 + 1: false} {
		server := resolved(t, p, func(s *Settings) { s.Sorted, s.MaxMemory = true, 1<<20 })
		client := resolved(t, p, func(s *Settings) { s.Iterations = iterations })
		if got := new(agreement).follow(server, client.offer(), false); got != want {
			t.Errorf("following %d iterations gives %v", iterations, got)
		}
	}
}

func TestRecordOverCMHasTheLengthOfThePeersVersion(t *testing.T) {
	mine := qpInfo{LID: 1, QP: 2, Key: 3, Address: 4, GID: [16]byte{0: 5, 15: 6}}
	for version, length := range map[string]int{"6.06": 56, "6.28": 56, "6.29": 64} {
		s := resolved(t, Program{Verb: Atomic}, func(s *Settings) { s.Pairs, s.Iterations, s.CM = 3, 700, true })
		record := make([]byte, length)
		record[3], record[11], record[19], record[31], record[length-24], record[length-9] = 1, 2, 3, 4, 5, 6
		messages := preamble(version)
		if version != "6.06" {
			messages = append(messages, theirOffer(longOffer, map[int]uint32{60: 1}))
		}
		var got qpInfo
		heard, err := against(t, s, append(messages, record), func(c *control) error {
			agreed, err := handshake(c, s, 5, 16)
			if err == nil {
				got, err = exchangeBinary(c, step{}, mine, agreed.wideQPInfo)
			}
			return err
		})
		if err != nil || got != mine || !bytes.Equal(heard[len(heard)-1], record) {
			t.Errorf("%s: got %+v, %v, and the peer heard %x", version, got, err, heard[len(heard)-1])
		}
	}
}
