package packet

import (
	"cmp"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/testing/relaytest"
	"github.com/weftcomm/weft/internal/transport"
)

// proxiedSetups returns the two ends of a TCP connection that is to be encrypted, and what watches it.
func proxiedSetups(t *testing.T) ([2]transport.Setup, *relaytest.Tap) {
	ok := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	ok(err)
	defer l.Close()
	proxy := relaytest.StartTap(t, l.Addr().String())
	near, err := new(net.Dialer).DialContext(t.Context(), "tcp", proxy.Address)
	ok(err)
	far, err := l.Accept()
	ok(err)

	credentials, err := auth.New("the secret of this test", nil)
	ok(err)
	var sessions [2]*auth.Session
	answered := make(chan error, 1)
	go func() {
		var err error
		sessions[1], err = credentials.Answer(t.Context(), far)
		answered <- err
	}()
	sessions[0], err = credentials.Dial(t.Context(), near, "")
	ok(cmp.Or(err, <-answered))

	var setups [2]transport.Setup
	for i, conn := range []net.Conn{near, far} {
		t.Cleanup(func() { conn.Close() })
		const recordsPerKey = 5
		ciphers, err := sessions[i].Ciphers(i == 0, recordsPerKey)
		ok(err)
		setups[i] = transport.Setup{
			Context: t.Context(), Conn: conn.(*net.TCPConn), Encrypt: ciphers, MayUseTCP: true,
			PeerTimeout: time.Minute, RemotePeerTimeout: time.Minute,
		}
	}
	return setups, proxy
}

func TestSideChannelAndFailoverToTCPAreEncrypted(t *testing.T) {
	setups, proxy := proxiedSetups(t)
	random := rand.New(rand.NewPCG(1, 0))
	rails := [2]*fakeRail{{t: t, random: random}, {t: t, random: random}}
	var ends [2]*end
	for i, s := range setups {
		port, _ := newPort(t)
		l, err := port.New(s)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(l.Close)
		rails[i].peer = rails[1-i]
		err = l.Add(rails[i])
		if err != nil {
			t.Fatal(err)
		}
		ends[i] = &end{Link: l, t: t, random: random}
	}
	const frames = 200
	err := exchange(ends, frames, func(step int) {
		rails[0].broken = step >= 20
		if step > 10_000 {
			time.Sleep(20 * time.Microsecond) // The proxy needs the processor too.
		}
	})
	if err != nil || !ends[0].overTCP() || !ends[1].overTCP() {
		t.Fatalf("the rails are %v and %v: %v", ends[0].Rails(), ends[1].Rails(), err)
	}
	if proxy.Saw("unplugged") {
		t.Error("the report of the rail's failure crossed in the clear")
	}
	for n := range uint64(frames) {
		_, payload := frame(n)
		if len(payload) >= 16 && proxy.Saw(string(payload[:16])) {
			t.Fatalf("frame %d crossed in the clear", n)
		}
	}
}
