package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/host"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/cluster/internal/peer"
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
	name, _ := os.Hostname() // A rank can do without a host name.
	jn := &joiner{cfg: cfg, place: place, host: name, open: peer.Open}
	if !place.OneHost { // Ranks in containers of one host have different names.
		jn.hostID = host.ID(name)
	}
	j, err := jn.run(limited)
	if err == nil {
		return j, nil
	}
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w, after %v (Config.Timeout or WEFT_JOIN_TIMEOUT)", err, cfg.Timeout)
		if place.NamedByEachHost && !jn.hasCredentials() {
			err = fmt.Errorf("%w; %s", err, needsCredentials)
		}
	}
	return nil, failed(fmt.Sprintf("join as rank %d of %d", place.Rank, place.Size), err)
}

const needsCredentials = "if rank 0's MASTER_ADDR is on loopback, other hosts can join only a job with " +
	"credentials, such as WEFT_SECRET"

// A joiner holds the state of a Join that is under way.
type joiner struct {
	cfg    Config
	place  launch.Place
	host   string
	hostID string // It is the same at the ranks that share a host.
	open   func(weft.Config) (peer.Node, error)

	interfaceIP netip.Addr           // This host's address on Config.Interface, if that is set.
	guessed     bool                 // See control.Config.Guessed.
	coordinator *control.Coordinator // Nil except at rank 0.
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
	targets, err := jn.findCoordinator(ctx)
	if err != nil {
		if jn.coordinator != nil {
			jn.coordinator.Wait()
		}
		return nil, err
	}
	p := jn.place
	ctl, err := control.Join(ctx, control.Config{
		Rank: p.Rank, Size: p.Size, Host: jn.host, HostID: jn.hostID, IP: jn.interfaceIP, OneHost: jn.loopbackOnly(),
		Targets: targets, Guessed: jn.guessed, Coordinator: jn.coordinator, HasCredentials: jn.hasCredentials(),
		Node: jn.cfg.Node, ControlNode: jn.controlSettings(), Open: jn.open,
	})
	if err != nil {
		return nil, rankError(err)
	}
	return &Job{rank: p.Rank, size: p.Size, launcher: p.Launcher, control: ctl, callLock: make(chan struct{}, 1)}, nil
}

// separatePeerTimeout is the default PeerTimeout of control connections that may have a network of their own.
const separatePeerTimeout = time.Minute

// controlSettings returns the settings for control connections. With Config.Interface and a rendezvous that
// the job was given, they may be on a network that carries none of its data. The job then outlasts a short
// outage there, and its other connections still find a silent host in the usual time.
func (jn *joiner) controlSettings() weft.Config {
	cfg := jn.cfg.Node
	chosen := cfg.PeerTimeout != 0 || strings.TrimSpace(os.Getenv("WEFT_PEER_TIMEOUT")) != ""
	if !chosen && jn.interfaceIP.IsValid() && jn.place.Store == nil {
		cfg.PeerTimeout = separatePeerTimeout
	}
	return cfg
}
