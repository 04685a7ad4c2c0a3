package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/retry"
)

// Join learns this process's rank from its launcher, and returns when every rank has arrived.
// If one has not within Config.Timeout, or is lost meanwhile, the error is a *RankError on
// all the others. If rank 0 is stopped, it returns up to 4 s after its context has ended.
// After a loss, rank 0 stays for up to 2 s to tell the ranks that have yet to arrive.
//
// A job has at most 16,384 ranks. Under PMI or PMIx, a process joins once.
func Join(ctx context.Context, cfg Config) (*Job, error) {
	if err := cfg.resolve(); err != nil {
		return nil, fmt.Errorf("cluster: join: %w", err)
	}
	limited, cancel := context.WithTimeout(ctx, cfg.Timeout)
	defer cancel()
	place, err := cfg.place(limited)
	if err != nil {
		return nil, fmt.Errorf("cluster: join: %w", err)
	}
	if place.Store != nil {
		defer place.Store.Close() //nolint:errcheck // A launcher that minds reports the error itself.
	}
	host, _ := os.Hostname() // A rank can do without a host name.
	j, err := (&joiner{cfg: cfg, place: place, host: host, open: openNode}).run(limited)
	if err == nil {
		return j, nil
	}
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w, after %v (Config.Timeout or WEFT_JOIN_TIMEOUT)", err, cfg.Timeout)
	}
	return nil, fmt.Errorf("cluster: join as rank %d of %d: %w", place.Rank, place.Size, err)
}

// A joiner holds the state of a Join that is under way.
type joiner struct {
	cfg   Config
	place launch.Place
	host  string
	open  func(weft.Config) (netNode, error)

	interfaceIP netip.Addr // This host's address on Config.Interface, if that is set.

	// undo frees these if the Join fails.
	coordinator *coordinator
	controlNode netNode
	control     *controlConn
	nodes       []netNode
}

// rendezvousInfo is what rank 0 passes to the other ranks through the launcher.
type rendezvousInfo struct {
	Address string `json:"address"`
	Secret  string `json:"secret,omitempty"`
}

func (jn *joiner) run(ctx context.Context) (_ *Job, err error) {
	defer func() {
		if err != nil {
			jn.undo()
		}
	}()
	if jn.place.Size > maxSize {
		return nil, fmt.Errorf("%w: the most ranks that a job can have is %d", weft.ErrLimit, maxSize)
	}
	if jn.cfg.Interface != "" {
		jn.interfaceIP, err = interfaceAddress(jn.cfg.Interface)
		if err != nil {
			return nil, err
		}
	}
	address, err := jn.findCoordinator(ctx)
	if err != nil {
		return nil, err
	}
	jn.controlNode, err = jn.open(jn.controlConfig(leaveTimeout))
	if err != nil {
		return nil, err
	}
	if err := jn.register(ctx, address); err != nil {
		return nil, err
	}
	return jn.job(), nil
}

func onLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

// findCoordinator returns the address at which this rank reaches the coordinator, which it first starts at
// rank 0. Afterwards, place.Rendezvous and the credentials are the same at all ranks.
func (jn *joiner) findCoordinator(ctx context.Context) (address string, err error) {
	p, node := &jn.place, &jn.cfg.Node
	var in rendezvousInfo
	if p.Rendezvous == "" && p.Rank == 0 {
		if node.Secret == "" && node.TLS == nil && !auth.InEnv() {
			in.Secret = rand.Text() + rand.Text()
			node.Secret = weft.Secret(in.Secret)
		}
		host := jn.host
		if p.OneHost || p.Size == 1 {
			host = "127.0.0.1"
		} else if jn.interfaceIP.IsValid() {
			host = jn.interfaceIP.String()
		}
		p.Rendezvous = net.JoinHostPort(host, "0")
	}
	if p.Rank == 0 {
		address, err = jn.startCoordinator()
		if err != nil {
			return "", err
		}
	}
	if p.Store != nil {
		in.Address = p.Rendezvous
		value, _ := json.Marshal(in) // Strings cannot fail to encode.
		value, err = p.Store.Share(ctx, value)
		if absent, ok := errors.AsType[*launch.AbsentError](err); ok {
			text := ranksHave(absent.Ranks, nil) + " not arrived"
			return "", (&RankError{Ranks: absent.Ranks, text: text}).with(absent.Err)
		}
		if err != nil {
			return "", err
		}
		err = json.Unmarshal(value, &in)
		if err == nil {
			_, err = portOf(in.Address)
		}
		if err != nil {
			return "", errors.New("what the launcher passed on from rank 0 is not its address")
		}
		p.Rendezvous, node.Secret = in.Address, cmp.Or(weft.Secret(in.Secret), node.Secret)
	}
	return cmp.Or(address, p.Rendezvous), nil
}

// controlConfig returns the settings for the nodes of control connections, which are mostly idle and carry
// none of the program's data. Over TCP each costs rank 0 a few KiB, where RDMA would take a queue pair and its
// buffers.
func (jn *joiner) controlConfig(closeTimeout time.Duration) weft.Config {
	cfg := jn.cfg.Node
	cfg.Transports, cfg.Logger, cfg.CloseTimeout = []string{"tcp"}, slog.New(slog.DiscardHandler), closeTimeout
	return cfg
}

func (jn *joiner) startCoordinator() (address string, err error) {
	host, port, _ := net.SplitHostPort(jn.place.Rendezvous)
	p, err := jn.open(jn.controlConfig(endTimeout))
	if err != nil {
		return "", err
	}
	// The coordinator listens on all addresses if the rendezvous is a name, since that may resolve to loopback
	// on its own host or belong to a service that is not up yet. It does the same if it cannot bind the given
	// address, which may be that of a gateway that forwards connections.
	bind := ""
	if ip, _ := netip.ParseAddr(host); onLoopback(jn.place.Rendezvous) || ip.IsValid() && !ip.IsUnspecified() {
		bind = host
	}
	at, err := p.listen(net.JoinHostPort(bind, port))
	if errors.Is(err, syscall.EADDRNOTAVAIL) && !onLoopback(jn.place.Rendezvous) {
		bind = ""
		at, err = p.listen(net.JoinHostPort(bind, port))
	}
	if err != nil {
		_ = p.Close()
		return "", fmt.Errorf("the rendezvous is %s: %w", jn.place.Rendezvous, err)
	}
	jn.coordinator = startCoordinator(p, jn.place.Size, jn.cfg.Partial)
	jn.place.Rendezvous = net.JoinHostPort(host, strconv.Itoa(int(at.Port())))
	if jn.cfg.Listening != nil {
		jn.cfg.Listening(net.TCPAddrFromAddrPort(at))
	}
	if bind == "" {
		at = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port())
	}
	return at.String(), nil
}

// register connects to the coordinator, and returns once the table has arrived. It retries until rank 0's name
// resolves and this job's coordinator listens there.
func (jn *joiner) register(ctx context.Context, address string) error {
	var e entry
	var latest error
	for range retry.Attempts(ctx, 5*time.Millisecond, time.Second/2) {
		c, err := jn.controlNode.dial(ctx, address)
		if err == nil {
			if jn.nodes == nil {
				e, err = jn.listen(onLoopback(jn.place.Rendezvous), addrPort(c.LocalAddr()).Addr())
				if err != nil {
					return err
				}
			}
			hello := record{Kind: kindHello, Rank: jn.place.Rank, Size: jn.place.Size, Entry: e.String()}
			jn.control = startControl(c, hello)
			err = jn.awaitTable(ctx)
			if err == nil || jn.control.heard.Load() || ctx.Err() != nil {
				return err
			}
			c.Abort()
			jn.control, err = nil, errors.New("what listens there hangs up, as an earlier job does")
		}
		if errors.Is(err, weft.ErrCredentials) {
			return err
		}
		if latest == nil || ctx.Err() == nil {
			latest = err
		}
	}
	why := fmt.Sprintf("rank 0 has not arrived at %s, cannot be reached there, or has given the job up", address)
	if latest != nil {
		why += " (" + latest.Error() + ")"
	}
	return (&RankError{Ranks: []int{0}, text: why}).with(ctx.Err())
}

// listen opens the program's node and the internal one, and returns the entry that says where they listen.
// local is the address from which this rank reaches the coordinator.
func (jn *joiner) listen(oneHost bool, local netip.Addr) (entry, error) {
	host := strings.ReplaceAll(printable(jn.host, maxHost), " ", "_")
	e := entry{host: cmp.Or(host, "unnamed"), ip: cmp.Or(jn.interfaceIP, local)}
	bind := e.ip.String()
	if !oneHost && !jn.interfaceIP.IsValid() && local.IsLoopback() {
		e.ip, bind = netip.Addr{}, ""
	}
	for role := range nodeRoles {
		p, err := jn.open(jn.cfg.Node)
		if err != nil {
			return e, err
		}
		jn.nodes = append(jn.nodes, p)
		at, err := p.listen(net.JoinHostPort(bind, "0"))
		if err != nil {
			return e, err
		}
		e.ports[role] = at.Port()
	}
	return e, nil
}

// awaitTable waits for the table. If the deadline passes first, it tells the coordinator, which then names the
// missing ranks or begins a partial job.
func (jn *joiner) awaitTable(ctx context.Context) error {
	ctl := jn.control
	select {
	case <-ctl.joined:
	case <-ctl.health.Done():
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		ctl.send(record{Kind: kindCallError})
		ctl.awaitTable()
	}
	err := ctl.failure(ctx.Err())
	switch {
	case closed(ctl.joined):
		return nil
	case err != nil:
		return err
	}
	return (&RankError{Ranks: []int{0}, text: "rank 0 does not answer, and may be stopped"}).with(ctx.Err())
}

func (jn *joiner) job() *Job {
	j := &Job{
		rank: jn.place.Rank, size: jn.place.Size, launcher: jn.place.Launcher,
		coordinator: jn.coordinator, controlNode: jn.controlNode, control: jn.control, callLock: make(chan struct{}, 1),
	}
	j.program = newPeers(jn.nodes[programNode], programNode, jn.control)
	j.internal = newPeers(jn.nodes[internalNode], internalNode, jn.control)
	j.relay = &relay{control: jn.control, internal: j.internal, program: j.program}
	j.relay.forwarded, j.relay.shared = make(chan struct{}), make(chan struct{})
	j.program.start(j.suspect, j.relay.handle)
	j.internal.start(j.suspect, j.relay.handle)
	j.internal.spawn(j.watchWithoutCoordinator)
	return j
}

func (jn *joiner) undo() {
	for _, p := range jn.nodes {
		_ = p.Close() // The node has carried no data.
	}
	if jn.control != nil {
		leave(jn.control, jn.controlNode, jn.coordinator)
		return
	}
	if jn.controlNode != nil {
		_ = jn.controlNode.Close()
	}
	if jn.coordinator != nil {
		jn.coordinator.await()
	}
}
