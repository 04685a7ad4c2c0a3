package stripe

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// MaxStripes is the most stripes that an endpoint has.
	MaxStripes = 16

	defaultStripes = 4
	secretSize     = 32

	// A striped send takes one more round trip, so it must be large enough to gain that back at a flow's
	// usual cap. Over a long path the cap is the socket's window, which maxThreshold is well above.
	minThreshold = 1 << 20
	maxThreshold = 8 << 20
	flowRate     = 1e9 // This is in bytes a second.

	// A direct path with a shorter round trip than this is most likely one between containers of a host. Nothing
	// caps its flows, and waking the stripes' goroutines would halve the speed of a message near minThreshold.
	shortestNetwork = 20 * time.Microsecond
)

// Plan is what the two sides of a handshake have agreed on.
type Plan struct {
	Stripes int
	Secret  []byte

	// Dialled says that this side dials. Listener is the listener's address, as this side sees it. Direct says
	// that both sides see the same addresses, so that no relay or translation of addresses lies between them.
	Dialled, Direct bool
	Listener        netip.AddrPort

	// MinSize is the size of the smallest message or get that this side asks for in stripes, and MinPut is that
	// of the smallest put.
	MinSize, MinPut int

	// The caller of Agree sets these, which are as for the endpoint's own link.
	Encrypt                        bool
	PeerTimeout, RemotePeerTimeout time.Duration
}

// Offer returns this side's part of a hello. The setting is weft.Config.Stripes.
func Offer(setting int, conn net.Conn, dialled bool) wire.Striping {
	from, to := ends(conn, dialled)
	offer := wire.Striping{Stripes: setting, Route: fmt.Sprint(from, ">", to)}
	if !dialled {
		offer.Secret = make([]byte, secretSize)
		_, _ = rand.Read(offer.Secret) // It never fails.
	}
	return offer
}

// ends returns the addresses of a connection's dialler and listener, as this side sees them.
func ends(conn net.Conn, dialled bool) (from, to net.Addr) {
	if dialled {
		return conn.LocalAddr(), conn.RemoteAddr()
	}
	return conn.RemoteAddr(), conn.LocalAddr()
}

// Agree returns the plan for two offers, or nil if the endpoint's own connection is to be the only one.
func Agree(mine, theirs wire.Striping, conn *net.TCPConn, dialled bool) *Plan {
	dialler, listener := mine, theirs
	if !dialled {
		dialler, listener = theirs, mine
	}
	from, to := ends(conn, dialled)
	direct := mine.Route == theirs.Route
	stripes := count(dialler, listener, direct && tcp.WithinHost(from, to))
	if stripes == 1 {
		return nil
	}
	p := &Plan{
		Stripes: stripes, Secret: listener.Secret,
		Dialled: dialled, Direct: direct, Listener: to.(*net.TCPAddr).AddrPort(),
	}
	rtt := roundTripOf(conn)
	p.MinSize = threshold(rtt, p.Direct && mine.Stripes == 0 && theirs.Stripes == 0)
	p.MinPut = putThreshold(rtt, p.MinSize)
	return p
}

// count takes the lower of the two sides' settings. If neither has one, a local connection has no stripes.
// That is one within a host and with no relay, so that nothing caps its flow.
func count(dialler, listener wire.Striping, local bool) int {
	fewer, more := min(dialler.Stripes, listener.Stripes), max(dialler.Stripes, listener.Stripes)
	switch {
	case dialler.Route == "" || len(listener.Secret) != secretSize || fewer < 0:
		return 1
	case fewer > 0:
		return min(fewer, MaxStripes)
	case more > 0:
		return min(more, MaxStripes)
	case local:
		return 1
	}
	return defaultStripes
}

// threshold returns the Plan.MinSize for a path. It is plain if it is direct, and neither side has a setting.
func threshold(rtt time.Duration, plain bool) int {
	if plain && rtt > 0 && rtt < shortestNetwork {
		return maxThreshold
	}
	return min(max(int(rtt.Seconds()*flowRate), minThreshold), maxThreshold)
}

// putThreshold returns the Plan.MinPut for a path. Puts in frames follow each other with no pause, and each one in
// stripes waits for two round trips. So it must be large enough to take putTrips of those on one flow.
func putThreshold(rtt time.Duration, minSize int) int {
	const putTrips = 4
	return min(max(int(putTrips*rtt.Seconds()*flowRate), minSize), putTrips*maxThreshold)
}

// roundTripOf returns the round trip of the path that conn has taken, or 0 if that is not known.
func roundTripOf(conn *net.TCPConn) (rtt time.Duration) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { rtt = roundTrip(int(fd)) })
	}
	return rtt
}
