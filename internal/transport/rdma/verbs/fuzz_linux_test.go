package verbs

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// fixedToken is a peer that always sends the same token.
type fixedToken []byte

func (s fixedToken) ReceiveToken() ([]byte, error) { return s, nil }
func (fixedToken) SendToken([]byte) error          { return nil }

// The text is read as a device's name, as a handshake's token, and as a control message. There is no device,
// so each goes as far as the first call of the library.
func FuzzText(f *testing.F) {
	for _, seed := range []string{
		"mlx5_0", "mlx5_0:1:3", "a:256", ":1",
		`{"rails":2,"addresses":[{"device":"a","port":1,"gid":"::ffff:10.0.0.2","kind":1,"rate":100},` +
			`{"device":"b","gid":"fe80::2","kind":0,"dialled":true}]}`,
		`{"ends":[{"peer":1,"qp":7,"failure":"\u001b[2J"},{"address":{"mtu":3}}]}`,
		`{"opened":[{"epoch":1,"legs":[{"rail":1},{"rail":-1}]},{"epoch":2}],` +
			`"accepted":[{"epoch":1,"legs":[{"rail":0,"max_message":9}]},{"epoch":1,"failure":"\n"},{"epoch":1}]}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		checkDevice(t, string(text))
		checkToken(t, text)
		checkControl(t, text)
	})
}

func checkDevice(t *testing.T, text string) {
	d, err := ParseDevice(text)
	testtext.Printable(t, err)
	if err != nil {
		return
	}
	again, err := ParseDevice(strings.ReplaceAll(fmt.Sprintf("%s:%d:%d", d.Name, d.Port, d.GIDIndex), ":-1", ""))
	if err != nil || again != d || d.Port > 255 || d.GIDIndex > 255 {
		t.Fatalf("%q is read as %+v, and that as %+v, %v", text, d, again, err)
	}
}

func checkToken(t *testing.T, text []byte) {
	x := &setup{tokens: fixedToken(text), round: []*attempt{{}, {}}, mine: []address{
		{Device: "a", Port: 1, GID: netip.MustParseAddr("::ffff:10.0.0.1"), Kind: roceIPv4, Prefix: 24, Rate: 100},
		{Device: "a", Port: 1, GID: netip.MustParseAddr("fe80::1"), Kind: roceLinkLocal},
		{Device: "b", Port: 1, GID: netip.MustParseAddr("fe80::3"), Kind: infiniBand, Prefix: 64, Rate: 400, Dialled: true},
	}}
	offer, err := x.receiveToken()
	testtext.Printable(t, err)
	if err != nil {
		return
	}
	c := &chooser{mine: x.mine, theirs: offer.Addresses, most: offer.Rails}
	testtext.Printable(t, c.whyNone())
	chosen, used := c.next(false), map[string]bool{}
	for _, p := range chosen {
		mine := x.mine[p.mine]
		if len(chosen) > offer.Rails || used[mine.Device] || mine.Kind != offer.Addresses[p.theirs].Kind {
			t.Fatalf("the rails are %v", chosen)
		}
		used[mine.Device] = true
	}
	_, err = x.receiveEnds(func(*attempt, end) { t.Fatal("the peer revived a rail that had failed") })
	testtext.Printable(t, err, x.round[0].Failure, x.round[1].Failure)
}

// The mover is opening each set on a rail whose messages are too small, so none may come up.
func checkControl(t *testing.T, text []byte) {
	r := &qpRail{}
	c := newMover(Config{}, []*qpRail{r})
	c.rails = []*qpRail{nil, nil}
	for p := range purposes {
		l := &c.opened[p]
		l.epoch, l.qps = 1, []*queuePair{{set: l, rail: r}}
	}
	testtext.Printable(t, c.HandleControl(text))
	for p := range purposes {
		opened, accepted := &c.opened[p], &c.accepted[p]
		if opened.up || opened.epoch != 1 || accepted.up || accepted.qps != nil {
			t.Fatalf("the sets are %+v and %+v", opened, accepted)
		}
		testtext.Printable(t, opened.openErr, accepted.openErr)
	}
	if err := newMover(Config{}, nil).HandleControl(c.TakeControl()); err != nil {
		t.Fatalf("the answer %s is refused: %v", c.TakeControl(), err)
	}
}
