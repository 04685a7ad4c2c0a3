package perftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/rdmacm"
)

const (
	// cmPollPeriod is how often a wait for the connection manager checks for a timeout or an interrupt. It is
	// also the pause before a rejected request is made again.
	cmPollPeriod = 50 * time.Millisecond

	resolveTimeout = 5 * time.Second
)

// errRejected is wrapped by the error for a connection request that nobody listens for.
var errRejected = errors.New("the request was rejected")

// connManager makes connections through the RDMA connection manager, librdmacm, and owns their IDs.
type connManager struct {
	*Settings
	ctx      context.Context
	service  ibverbs.Service
	events   *rdmacm.Channel
	listener rdmacm.ID
	ids      []rdmacm.ID
}

// createQPFunc creates the QP of a connection's ID, and returns the parameters with which to connect or accept.
type createQPFunc func(rdmacm.ID) (rdmacm.ConnParam, error)

func newManager(ctx context.Context, s *Settings, service ibverbs.Service) (*connManager, error) {
	events, err := rdmacm.NewChannel()
	if err != nil {
		return nil, err
	}
	return &connManager{Settings: s, ctx: ctx, service: service, events: events}, nil
}

func awaitReadable(fds ...int) {
	set := make([]unix.PollFd, len(fds))
	for i, fd := range fds {
		set[i] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	}
	_, _ = unix.Poll(set, int(cmPollPeriod.Milliseconds())) // After a failure too, the caller checks again.
}

// expect waits for the next event of the given kind. A timeout of 0 means no limit.
func (m *connManager) expect(kind rdmacm.Kind, timeout time.Duration) (rdmacm.Event, error) {
	for began := time.Now(); m.ctx.Err() == nil; {
		e, err := m.events.Next()
		switch {
		case errors.Is(err, syscall.EAGAIN) && timeout != 0 && time.Since(began) > timeout:
			return e, fmt.Errorf("the peer did not answer for %v (--timeout); %s", timeout, sameFlags)
		case errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EINTR):
			awaitReadable(m.events.Fd)
		case err != nil || e.Kind == kind:
			return e, err
		case e.Kind == rdmacm.Established: // The event belongs to an earlier Accept.
		case e.Kind == rdmacm.Rejected || e.Kind == rdmacm.Unreachable && e.Status > 0:
			return e, fmt.Errorf("%w: %v", errRejected, e)
		default:
			return e, fmt.Errorf("librdmacm reports %v", e)
		}
	}
	return rdmacm.Event{}, ErrInterrupted
}

// dial makes one connection, and calls createQP in each attempt. It repeats a rejected request, because
// perftest's server starts to listen for the test's QPs only some time after the control connection is made.
func (m *connManager) dial(createQP createQPFunc) (rdmacm.Event, error) {
	found, err := net.DefaultResolver.LookupNetIP(m.ctx, "ip", m.host())
	if err != nil {
		return rdmacm.Event{}, err
	}
	preferred := func(a netip.Addr) bool { return a.Unmap().Is4() != m.IPv6Address }
	host := found[max(0, slices.IndexFunc(found, preferred))].Unmap()
	address := netip.AddrPortFrom(host, uint16(m.Port))
	began := time.Now()
	for range retry.Attempts(m.ctx, cmPollPeriod, cmPollPeriod) {
		id, err := m.events.NewID(m.service)
		if err != nil {
			return rdmacm.Event{}, err
		}
		e, err := m.try(id, address, createQP)
		if err == nil {
			m.ids = append(m.ids, id)
			return e, nil
		}
		id.Close()
		switch {
		case errors.Is(err, ErrInterrupted):
			return e, err
		case !errors.Is(err, errRejected):
			return e, fmt.Errorf("connecting to %v with -R or -z, which need the address of an RDMA device: %w",
				address, err)
		case time.Since(began) > dialRetryLimit:
			return e, fmt.Errorf("no server takes a connection on %v; start it first, with the same -R or -z, -p and -q: %w",
				address, err)
		}
	}
	return rdmacm.Event{}, ErrInterrupted
}

func (m *connManager) try(id rdmacm.ID, address netip.AddrPort, createQP createQPFunc) (e rdmacm.Event, err error) {
	then := func(kind rdmacm.Kind, begun error) {
		if err = begun; err == nil {
			e, err = m.expect(kind, m.Timeout)
		}
	}
	then(rdmacm.AddressResolved, id.ResolveAddress(m.Source, address, resolveTimeout))
	if err == nil && m.TrafficClass != 0 {
		err = id.SetTrafficClass(uint8(m.TrafficClass))
	}
	if err != nil {
		return e, err
	}
	then(rdmacm.RouteResolved, id.ResolveRoute(resolveTimeout))
	if err != nil {
		return e, err
	}
	params, err := m.connParams(id, createQP)
	if err == nil {
		then(rdmacm.Established, id.Connect(params))
	}
	return e, err
}

func (m *connManager) connParams(id rdmacm.ID, createQP createQPFunc) (rdmacm.ConnParam, error) {
	if m.service == ibverbs.RC && m.QPTimeout != defaultQPTimeout {
		if err := id.SetTimeout(uint8(m.QPTimeout)); err != nil {
			return rdmacm.ConnParam{}, fmt.Errorf("setting -u: %w", err)
		}
	}
	params, err := createQP(id)
	params.Retries, params.RNRRetries = uint8(m.Retries), maxRetries
	return params, err
}

func (m *connManager) listen(backlog int) (err error) {
	address := netip.IPv4Unspecified()
	if m.IPv6Address {
		address = netip.IPv6Unspecified()
	}
	m.listener, err = m.events.NewID(m.service)
	if err == nil {
		err = m.listener.Listen(netip.AddrPortFrom(cmp.Or(m.Source, address), uint16(m.Port)), backlog)
	}
	if err != nil {
		return fmt.Errorf("listening on port %d (-p) with -R or -z: %w", m.Port, err)
	}
	return nil
}

// accept takes one connection.
func (m *connManager) accept(timeout time.Duration, createQP createQPFunc) error {
	e, err := m.expect(rdmacm.Requested, timeout)
	if err != nil {
		return err
	}
	m.ids = append(m.ids, e.ID)
	params, err := m.connParams(e.ID, createQP)
	if err != nil {
		return err
	}
	if m.service == ibverbs.RC {
		params.ReadsOut = min(params.ReadsOut, e.ReadsOut)
	}
	return e.ID.Accept(params)
}

func (m *connManager) stopListening() {
	m.listener.Close()
	m.listener = rdmacm.ID{}
}

func (m *connManager) disconnect() {
	for _, id := range m.ids {
		id.Disconnect()
	}
}

// close destroys the IDs with their QPs, and the event channel.
func (m *connManager) close() {
	m.stopListening()
	for _, id := range m.ids {
		id.Close()
	}
	m.events.Close()
}
