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
	if place.Board != nil {
		defer place.Board.Close() //nolint:errcheck // the launcher says so itself if it minds
	}
	host, _ := os.Hostname() // a rank can do without a name
	j, err := (&joining{cfg: cfg, place: place, host: host, open: openNode}).run(limited)
	if err == nil {
		return j, nil
	}
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w, after %v (Config.Timeout or WEFT_JOIN_TIMEOUT)", err, cfg.Timeout)
	}
	return nil, fmt.Errorf("cluster: join as rank %d of %d: %w", place.Rank, place.Size, err)
}

// joining is a Join under way.
type joining struct {
	cfg   Config
	place launch.Place
	host  string
	open  func(weft.Config) (port, error)

	own netip.Addr // of Config.Interface, if that is set

	// What a failure has to free.
	hub     *hub
	control port
	line    *line
	ports   []port
}

// An invitation is what rank 0 passes through the launcher.
type invitation struct {
	Address string `json:"address"`
	Secret  string `json:"secret,omitempty"`
}

func (g *joining) run(ctx context.Context) (_ *Job, err error) {
	defer func() {
		if err != nil {
			g.undo()
		}
	}()
	if g.place.Size > maxSize {
		return nil, fmt.Errorf("%w: the most ranks that a job can have is %d", weft.ErrLimit, maxSize)
	}
	if g.cfg.Interface != "" {
		g.own, err = interfaceAddress(g.cfg.Interface)
		if err != nil {
			return nil, err
		}
	}
	address, err := g.findHub(ctx)
	if err != nil {
		return nil, err
	}
	g.control, err = g.open(g.controlConfig(leaveTimeout))
	if err != nil {
		return nil, err
	}
	if err := g.meet(ctx, address); err != nil {
		return nil, err
	}
	return g.job(), nil
}

func onLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

// findHub starts the hub at rank 0, and returns the address at which this rank reaches it.
// It leaves place.Rendezvous and the credentials as all ranks have them.
func (g *joining) findHub(ctx context.Context) (address string, err error) {
	p, node := &g.place, &g.cfg.Node
	var in invitation
	if p.Rendezvous == "" && p.Rank == 0 {
		if node.Secret == "" && node.TLS == nil && !auth.InEnv() {
			in.Secret = rand.Text() + rand.Text()
			node.Secret = weft.Secret(in.Secret)
		}
		host := g.host
		if p.OneHost || p.Size == 1 {
			host = "127.0.0.1"
		} else if g.own.IsValid() {
			host = g.own.String()
		}
		p.Rendezvous = net.JoinHostPort(host, "0")
	}
	if p.Rank == 0 {
		address, err = g.startHub()
		if err != nil {
			return "", err
		}
	}
	if p.Board != nil {
		in.Address = p.Rendezvous
		value, _ := json.Marshal(in) // strings cannot fail
		value, err = p.Board.Share(ctx, value)
		if absent, ok := errors.AsType[*launch.AbsentError](err); ok {
			return "", (&RankError{Ranks: absent.Ranks, text: ranksHave(absent.Ranks, nil) + " not arrived"}).with(absent.Err)
		} else if err != nil {
			return "", err
		}
		if err = json.Unmarshal(value, &in); err == nil {
			_, err = portOf(in.Address)
		}
		if err != nil {
			return "", errors.New("what the launcher passed on from rank 0 is not its address")
		}
		p.Rendezvous, node.Secret = in.Address, cmp.Or(weft.Secret(in.Secret), node.Secret)
	}
	return cmp.Or(address, p.Rendezvous), nil
}

// controlConfig is for the lines. They wait all the time, and carry none of the program's data.
// Over TCP each costs rank 0 a few KiB, where RDMA would take a queue pair and its buffers.
func (g *joining) controlConfig(closeTimeout time.Duration) weft.Config {
	cfg := g.cfg.Node
	cfg.Transports, cfg.Logger, cfg.CloseTimeout = []string{"tcp"}, slog.New(slog.DiscardHandler), closeTimeout
	return cfg
}

func (g *joining) startHub() (address string, err error) {
	host, port, _ := net.SplitHostPort(g.place.Rendezvous)
	p, err := g.open(g.controlConfig(endTimeout))
	if err != nil {
		return "", err
	}
	// A name may be loopback on its own host, or that of a service which is not yet up. An address
	// may be that of a gateway, which passes connections on. For those it listens on all.
	bind := ""
	if ip, _ := netip.ParseAddr(host); onLoopback(g.place.Rendezvous) || ip.IsValid() && !ip.IsUnspecified() {
		bind = host
	}
	at, err := p.listen(net.JoinHostPort(bind, port))
	if errors.Is(err, syscall.EADDRNOTAVAIL) && !onLoopback(g.place.Rendezvous) {
		bind = ""
		at, err = p.listen(net.JoinHostPort(bind, port))
	}
	if err != nil {
		_ = p.Close()
		return "", fmt.Errorf("the rendezvous is %s: %w", g.place.Rendezvous, err)
	}
	g.hub = startHub(p, g.place.Size, g.cfg.Partial)
	g.place.Rendezvous = net.JoinHostPort(host, strconv.Itoa(int(at.Port())))
	if g.cfg.Listening != nil {
		g.cfg.Listening(net.TCPAddrFromAddrPort(at))
	}
	if bind == "" {
		at = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port())
	}
	return at.String(), nil
}

// meet returns once the line has the table. It tries until rank 0's name resolves, and this
// job's hub listens there.
func (g *joining) meet(ctx context.Context, address string) error {
	var e entry
	var latest error
	for pause := 5 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, time.Second/2) {
		l, err := g.control.dial(ctx, address)
		if err == nil {
			if g.ports == nil {
				e, err = g.listen(onLoopback(g.place.Rendezvous), addrPort(l.LocalAddr()).Addr())
				if err != nil {
					return err
				}
			}
			g.line = startLine(l, record{Kind: kindHello, Rank: g.place.Rank, Size: g.place.Size, Entry: e.String()})
			err = g.awaitTable(ctx)
			if err == nil || g.line.heard.Load() || ctx.Err() != nil {
				return err
			}
			l.Abort()
			g.line, err = nil, errors.New("what listens there hangs up, as an earlier job does")
		}
		if errors.Is(err, weft.ErrCredentials) {
			return err
		} else if latest == nil || ctx.Err() == nil {
			latest = err
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
	why := fmt.Sprintf("rank 0 has not arrived at %s, cannot be reached there, or has given the job up", address)
	if latest != nil {
		why += " (" + latest.Error() + ")"
	}
	return (&RankError{Ranks: []int{0}, text: why}).with(ctx.Err())
}

// listen opens the planes' ports. local is the address from which this rank reaches the hub.
func (g *joining) listen(oneHost bool, local netip.Addr) (entry, error) {
	e := entry{host: cmp.Or(strings.ReplaceAll(printable(g.host, maxHost), " ", "_"), "unnamed"), ip: cmp.Or(g.own, local)}
	bind := e.ip.String()
	if !oneHost && !g.own.IsValid() && local.IsLoopback() {
		e.ip, bind = netip.Addr{}, ""
	}
	for in := range planes {
		p, err := g.open(g.cfg.Node)
		if err != nil {
			return e, err
		}
		g.ports = append(g.ports, p)
		at, err := p.listen(net.JoinHostPort(bind, "0"))
		if err != nil {
			return e, err
		}
		e.ports[in] = at.Port()
	}
	return e, nil
}

func (g *joining) awaitTable(ctx context.Context) error {
	ln := g.line
	select {
	case <-ln.seated:
	case <-ln.health.Done():
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		ln.send(record{Kind: kindComplaint})
		ln.awaitTable()
	}
	switch err := ln.failure(ctx.Err()); {
	case closed(ln.seated):
		return nil
	case err != nil:
		return err
	}
	return (&RankError{Ranks: []int{0}, text: "rank 0 does not answer, and may be stopped"}).with(ctx.Err())
}

func (g *joining) job() *Job {
	j := &Job{rank: g.place.Rank, size: g.place.Size, launcher: g.place.Launcher, hub: g.hub, control: g.control, line: g.line, turn: make(chan struct{}, 1)}
	j.program = newPeers(g.ports[programPlane], programPlane, g.line)
	j.own = newPeers(g.ports[jobPlane], jobPlane, g.line)
	j.relay = &relay{line: g.line, own: j.own, program: j.program, passed: make(chan struct{})}
	j.program.start(j.suspect, j.relay.hear)
	j.own.start(j.suspect, j.relay.hear)
	j.own.spawn(j.watchWithoutHub)
	return j
}

func (g *joining) undo() {
	for _, p := range g.ports {
		_ = p.Close() // it has carried nothing
	}
	if g.line != nil {
		hangUp(g.line, g.control, g.hub)
		return
	}
	if g.control != nil {
		_ = g.control.Close()
	}
	if g.hub != nil {
		g.hub.await()
	}
}
