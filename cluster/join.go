package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/connect/auth"
)

// Join learns this process's rank from its launcher, and returns when every rank has arrived.
// If one has not within Config.Timeout, or is lost meanwhile, the error is a *RankError on
// all the others. If rank 0 is stopped, it returns up to 4 s after its context has ended.
// After a loss, rank 0 stays for up to 2 s to tell the ranks that have yet to arrive.
//
// A job has at most 16,384 ranks. Under PMI or PMIx, a process joins once.
func Join(ctx context.Context, cfg Config) (*Job, error) {
	if err := cfg.resolve(); err != nil {
		return nil, failed("join", err)
	}
	limited, cancel := context.WithTimeout(ctx, cfg.Timeout)
	defer cancel()
	place, err := cfg.place(limited)
	if err != nil {
		return nil, failed("join", err)
	}
	if place.Store != nil {
		defer place.Store.Close() //nolint:errcheck // A launcher that minds reports the error itself.
	}
	host, _ := os.Hostname() // A rank can do without a host name.
	j, err := (&joiner{cfg: cfg, place: place, host: host, open: peer.Open}).run(limited)
	if err == nil {
		return j, nil
	}
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w, after %v (Config.Timeout or WEFT_JOIN_TIMEOUT)", err, cfg.Timeout)
	}
	return nil, failed(fmt.Sprintf("join as rank %d of %d", place.Rank, place.Size), err)
}

// A joiner holds the state of a Join that is under way.
type joiner struct {
	cfg   Config
	place launch.Place
	host  string
	open  func(weft.Config) (peer.Node, error)

	interfaceIP netip.Addr           // This host's address on Config.Interface, if that is set.
	coordinator *control.Coordinator // Nil except at rank 0.
}

// rendezvousInfo is what rank 0 passes to the other ranks through the launcher.
type rendezvousInfo struct {
	Address string `json:"address"`
	Secret  string `json:"secret,omitempty"`
}

func (jn *joiner) run(ctx context.Context) (_ *Job, err error) {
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
		if jn.coordinator != nil {
			jn.coordinator.Wait()
		}
		return nil, err
	}
	p := jn.place
	ctl, err := control.Join(ctx, control.Config{
		Rank: p.Rank, Size: p.Size, Host: jn.host, IP: jn.interfaceIP, OneHost: onLoopback(p.Rendezvous),
		Address: address, Coordinator: jn.coordinator, Node: jn.cfg.Node, Open: jn.open,
	})
	if err != nil {
		return nil, rankError(err)
	}
	return &Job{rank: p.Rank, size: p.Size, launcher: p.Launcher, control: ctl, callLock: make(chan struct{}, 1)}, nil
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
			blamed := &control.Error{Ranks: absent.Ranks, Text: control.RanksHave(absent.Ranks, nil) + " not arrived"}
			return "", rankError(blamed.With(absent.Err))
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

func (jn *joiner) startCoordinator() (address string, err error) {
	host, port, _ := net.SplitHostPort(jn.place.Rendezvous)
	p, err := jn.open(control.CoordinatorConfig(jn.cfg.Node))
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
	at, err := p.Listen(net.JoinHostPort(bind, port))
	if errors.Is(err, syscall.EADDRNOTAVAIL) && !onLoopback(jn.place.Rendezvous) {
		bind = ""
		at, err = p.Listen(net.JoinHostPort(bind, port))
	}
	if err != nil {
		_ = p.Close()
		return "", fmt.Errorf("the rendezvous is %s: %w", jn.place.Rendezvous, err)
	}
	jn.coordinator = control.StartCoordinator(p, jn.place.Size, jn.cfg.Partial)
	jn.place.Rendezvous = net.JoinHostPort(host, strconv.Itoa(int(at.Port())))
	if jn.cfg.Listening != nil {
		jn.cfg.Listening(net.TCPAddrFromAddrPort(at))
	}
	if bind == "" {
		at = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port())
	}
	return at.String(), nil
}
