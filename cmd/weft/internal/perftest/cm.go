package perftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/rdmacm"
)

const (
	// cmLook is how often a wait for librdmacm looks up.
	cmLook = 50 * time.Millisecond

	resolvePatience = 5 * time.Second
)

// errRejected is wrapped if nobody listens.
var errRejected = errors.New("the request was rejected")

// manager makes connections through librdmacm, and owns their IDs.
type manager struct {
	*Settings
	ctx      context.Context
	service  ibverbs.Service
	events   *rdmacm.Channel
	listener rdmacm.ID
	ids      []rdmacm.ID
}

// equip gives an ID its QP, and says what to ask for.
type equip func(rdmacm.ID) (rdmacm.Terms, error)

func newManager(ctx context.Context, s *Settings, service ibverbs.Service) (*manager, error) {
	events, err := rdmacm.NewChannel()
	if err != nil {
		return nil, err
	}
	return &manager{Settings: s, ctx: ctx, service: service, events: events}, nil
}

func awaitReadable(fds ...int) {
	set := make([]unix.PollFd, len(fds))
	for i, fd := range fds {
		set[i] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	}
	_, _ = unix.Poll(set, int(cmLook.Milliseconds())) // the caller looks in any case
}

// expect returns the next event of a kind. A patience of 0 has no end.
func (m *manager) expect(kind rdmacm.Kind, patience time.Duration) (rdmacm.Event, error) {
	for began := time.Now(); m.ctx.Err() == nil; {
		e, err := m.events.Next()
		switch {
		case errors.Is(err, syscall.EAGAIN) && patience != 0 && time.Since(began) > patience:
			return e, fmt.Errorf("the peer did not answer for %v (--timeout); %s", patience, sameFlags)
		case errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EINTR):
			awaitReadable(m.events.Fd)
		case err != nil || e.Kind == kind:
			return e, err
		case e.Kind == rdmacm.Established: // it is that of an earlier Accept
		case e.Kind == rdmacm.Rejected || e.Kind == rdmacm.Unreachable && e.Status > 0:
			return e, fmt.Errorf("%w: %v", errRejected, e)
		default:
			return e, fmt.Errorf("librdmacm reports %v", e)
		}
	}
	return rdmacm.Event{}, ErrInterrupted
}

// dial makes one connection. perftest's server listens anew, and late, for its second
// kind, so a request that is rejected is made again. Each try calls equip.
func (m *manager) dial(equip equip) (rdmacm.Event, error) {
	found, err := net.DefaultResolver.LookupNetIP(m.ctx, "ip", m.host())
	if err != nil {
		return rdmacm.Event{}, err
	}
	host := found[max(0, slices.IndexFunc(found, func(a netip.Addr) bool { return a.Unmap().Is4() }))].Unmap()
	address := netip.AddrPortFrom(host, uint16(m.Port))
	for began := time.Now(); ; time.Sleep(cmLook) {
		id, err := m.events.NewID(m.service)
		if err != nil {
			return rdmacm.Event{}, err
		}
		e, err := m.try(id, address, equip)
		if err == nil {
			m.ids = append(m.ids, id)
			return e, nil
		}
		id.Close()
		switch {
		case errors.Is(err, ErrInterrupted):
			return e, err
		case !errors.Is(err, errRejected):
			return e, fmt.Errorf("connecting to %v with -R, which needs the address of an RDMA device: %w", address, err)
		case time.Since(began) > dialPatience:
			return e, fmt.Errorf("no server takes a connection on %v; start it first, with -R and the same -p and -q: %w", address, err)
		}
	}
}

func (m *manager) try(id rdmacm.ID, address netip.AddrPort, equip equip) (e rdmacm.Event, err error) {
	then := func(kind rdmacm.Kind, begun error) {
		if err = begun; err == nil {
			e, err = m.expect(kind, m.Timeout)
		}
	}
	then(rdmacm.AddressResolved, id.ResolveAddress(address, resolvePatience))
	if err == nil && m.TrafficClass != 0 {
		err = id.SetTrafficClass(uint8(m.TrafficClass))
	}
	if err != nil {
		return e, err
	}
	then(rdmacm.RouteResolved, id.ResolveRoute(resolvePatience))
	if err != nil {
		return e, err
	}
	terms, err := m.terms(id, equip)
	if err == nil {
		then(rdmacm.Established, id.Connect(terms))
	}
	return e, err
}

func (m *manager) terms(id rdmacm.ID, equip equip) (rdmacm.Terms, error) {
	if m.service == ibverbs.RC && m.QPTimeout != defaultQPTimeout {
		if err := id.SetTimeout(uint8(m.QPTimeout)); err != nil {
			return rdmacm.Terms{}, fmt.Errorf("setting -u: %w", err)
		}
	}
	terms, err := equip(id)
	terms.Retries, terms.RNRRetries = retries, retries
	return terms, err
}

func (m *manager) listen(backlog int) (err error) {
	m.listener, err = m.events.NewID(m.service)
	if err == nil {
		err = m.listener.Listen(netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(m.Port)), backlog)
	}
	if err != nil {
		return fmt.Errorf("listening on port %d (-p) with -R: %w", m.Port, err)
	}
	return nil
}

// accept takes one connection.
func (m *manager) accept(patience time.Duration, equip equip) error {
	e, err := m.expect(rdmacm.Requested, patience)
	if err != nil {
		return err
	}
	m.ids = append(m.ids, e.ID)
	terms, err := m.terms(e.ID, equip)
	if err != nil {
		return err
	}
	if m.service == ibverbs.RC {
		terms.ReadsOut = min(terms.ReadsOut, e.ReadsOut)
	}
	return e.ID.Accept(terms)
}

func (m *manager) stopListening() {
	m.listener.Close()
	m.listener = rdmacm.ID{}
}

func (m *manager) disconnect() {
	for _, id := range m.ids {
		id.Disconnect()
	}
}

// close destroys the QPs too.
func (m *manager) close() {
	m.stopListening()
	for _, id := range m.ids {
		id.Close()
	}
	m.events.Close()
}
