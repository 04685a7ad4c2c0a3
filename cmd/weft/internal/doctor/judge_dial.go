package doctor

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"syscall"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/internal/wire"
)

func timedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) ||
		errors.Is(err, syscall.ETIMEDOUT)
}

// judgeDial explains why the server could not be reached. If err is a timeout, tcpErr is the result of a bare
// TCP connection that was tried afterwards.
func judgeDial(c check, address string, err, tcpErr error) Finding {
	if errors.As(tcpErr, new(*net.DNSError)) {
		err = tcpErr
	}
	_, port, _ := net.SplitHostPort(address)
	serve := "Run weft perf -p " + port + " there. It serves one run, and then exits."
	text := strings.TrimPrefix(plain(err), "dial "+address+": ")
	failure := func(what string) Finding { return c.saw(Failure, "%s: %s", what, text) }
	switch {
	case errors.Is(err, session.ErrNotServer):
		return c.saw(Failure, "%s", text).
			cure("Give the port of a weft perf server, of the same version, and not that of another program that uses Weft.")
	case errors.As(err, new(*net.DNSError)):
		return failure("the name is not resolved").
			cure("Check its spelling, /etc/hosts and /etc/resolv.conf, or give an IP address.")
	case errors.Is(err, syscall.ECONNREFUSED):
		return failure("nothing is listening").
			cure("%s If it is running, it has another client, or a firewall rejects the port.", serve)
	case errors.Is(err, syscall.ENETUNREACH) && c.subject == "":
		return failure("loopback is down").cure("Run ip link set lo up.")
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return failure("there is no route").
			cure("See that the host and this side's interface are up, and what ip route get says. " +
				"A firewall can also answer so.")
	case timedOut(err) && tcpErr != nil:
		return c.saw(Failure, "no answer: no TCP connection is made").
			cure("See that the host is up, and that firewalls and security groups pass TCP port %s.", port)
	case timedOut(err):
		return c.saw(Failure, "no answer: a TCP connection is made, but no handshake is finished in time").
			cure("What listens there is stopped or overloaded, or is another program. " +
				"Check the port, or give a longer --timeout.")
	case errors.Is(err, weft.ErrCredentials):
		return c.saw(Failure, "%s", text).
			cure("Give both sides the same WEFT_SECRET, or certificates from an authority that both have in WEFT_TLS_CA.")
	case errors.Is(err, wire.ErrForeign):
		return failure("another program has the port").cure("Check the port. %s", serve)
	case errors.Is(err, errors.ErrUnsupported):
		return c.saw(Failure, "%s", text).cure("Have WEFT_TRANSPORTS allow one path on both sides. tcp always works.")
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE), strings.Contains(text, "hung up"):
		return failure("it may not be Weft").cure("Check the port, and any proxy in front of it. %s", serve)
	case errors.As(err, new(hungError)):
		return failure("connecting").cure(hungDriver)
	}
	return c.saw(Failure, "%s", text).
		cure("See what the server has printed, and that weft version says the same on both sides.")
}
