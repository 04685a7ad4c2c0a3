package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/host"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/config/hostname"
	"github.com/weftcomm/weft/internal/connect/auth"
)

// spareOffsets lead from a rendezvous port that the launcher has not set aside to the ports that stand in for
// it. They are odd, because that port is usually even, and Linux prefers even ports for outgoing connections.
// They pass over the next hundred ports, which other jobs are likely to choose.
var spareOffsets = [...]int{117, 235, 353}

// rendezvousInfo is what rank 0 passes to the other ranks through the launcher.
type rendezvousInfo struct {
	Address string       `json:"address"`
	Others  []netip.Addr `json:"others,omitempty"` // More addresses of rank 0's host, with the same port.
	Run     string       `json:"run,omitempty"`
	Secret  string       `json:"secret,omitempty"`
}

// findCoordinator returns where this rank looks for the coordinator, which it first starts at rank 0.
// Afterwards, place.Rendezvous is set and the credentials are the same at all ranks.
func (jn *joiner) findCoordinator(ctx context.Context) ([]control.Target, error) {
	var in rendezvousInfo
	var own []control.Target
	if jn.place.Rank == 0 {
		if jn.place.Rendezvous == "" {
			in = jn.chooseRendezvous()
		}
		target, err := jn.startCoordinator(ctx)
		if err != nil {
			return nil, err
		}
		own = []control.Target{target}
	}
	if jn.place.Store != nil {
		in.Address = jn.place.Rendezvous
		if err := jn.share(ctx, &in); err != nil {
			return nil, err
		}
	}
	if own != nil {
		return own, nil
	}
	targets := jn.ports()
	jn.guessed = len(in.Others) > 0
	_, port, _ := net.SplitHostPort(jn.place.Rendezvous)
	for _, ip := range in.Others {
		targets = append(targets, control.Target{Address: net.JoinHostPort(ip.String(), port), Run: in.Run})
	}
	return targets, nil
}

// chooseRendezvous is rank 0's choice when the launcher has made none. The host's name comes first, but other
// hosts may be unable to resolve it, so its addresses go with it.
func (jn *joiner) chooseRendezvous() rendezvousInfo {
	in := rendezvousInfo{Run: rand.Text()}
	if !jn.hasCredentials() {
		in.Secret = rand.Text() + rand.Text()
		jn.cfg.Node.Secret = weft.Secret(in.Secret)
	}
	name := "127.0.0.1"
	switch {
	case jn.place.Size == 1:
	case jn.interfaceIP.IsValid():
		name = jn.interfaceIP.String()
	case !jn.place.OneHost:
		addresses := host.Addresses()
		in.Others = addresses[:min(len(addresses), host.MaxAddresses)]
		name = jn.host
		if !hostname.Valid(name) || isLoopback(name) {
			name = "" // This stands for all of the host's addresses.
		}
	}
	jn.place.Rendezvous, jn.place.Run = net.JoinHostPort(name, "0"), in.Run
	return in
}

// share replaces in with rank 0's, through the launcher, and adopts what it says.
func (jn *joiner) share(ctx context.Context, in *rendezvousInfo) error {
	value, _ := json.Marshal(in) // Strings and addresses cannot fail to encode.
	value, err := jn.place.Store.Share(ctx, value)
	if absent, ok := errors.AsType[*launch.AbsentError](err); ok {
		blamed := &control.Error{Ranks: absent.Ranks, Text: control.RanksHave(absent.Ranks, nil) + " not arrived"}
		return rankError(blamed.With(absent.Err))
	}
	if err != nil {
		return err
	}
	err = json.Unmarshal(value, in)
	if err == nil {
		_, err = portOf(in.Address)
	}
	unfit := func(ip netip.Addr) bool { return !ip.IsGlobalUnicast() || ip.Zone() != "" }
	if err != nil || len(in.Others) > host.MaxAddresses || slices.ContainsFunc(in.Others, unfit) {
		return errors.New("what the launcher passed on from rank 0 is not its address")
	}
	jn.place.Rendezvous, jn.place.Run = in.Address, in.Run
	jn.cfg.Node.Secret = cmp.Or(weft.Secret(in.Secret), jn.cfg.Node.Secret)
	return nil
}

// ports returns the rendezvous, and then its spare ports if it has any. Two jobs may have the same id and
// meet at one port, but not at the same offset. So the offset counts as part of the id.
func (jn *joiner) ports() []control.Target {
	p := jn.place
	targets := []control.Target{{Address: p.Rendezvous, Run: p.Run}}
	if !p.BorrowedPort {
		return targets
	}
	name, text, _ := net.SplitHostPort(p.Rendezvous)
	port, _ := strconv.Atoi(text) // The launcher's variables have been checked.
	for _, offset := range spareOffsets {
		if port+offset <= math.MaxUint16 {
			address := net.JoinHostPort(name, strconv.Itoa(port+offset))
			targets = append(targets, control.Target{Address: address, Run: fmt.Sprint("+", offset, " ", p.Run)})
		}
	}
	return targets
}

func (jn *joiner) hasCredentials() bool {
	return jn.cfg.Node.Secret != "" || jn.cfg.Node.TLS != nil || auth.InEnv()
}

// loopbackOnly reports whether the job keeps to loopback. Where each host may have its own name for rank 0's,
// a rendezvous on loopback does not show that there are no others, and a job with credentials admits them.
func (jn *joiner) loopbackOnly() bool {
	name, _, _ := net.SplitHostPort(jn.place.Rendezvous)
	return isLoopback(name) && (!jn.place.NamedByEachHost || !jn.hasCredentials())
}

func isLoopback(name string) bool {
	ip, _ := netip.ParseAddr(name)
	return name == "localhost" || ip.IsLoopback()
}

// startCoordinator starts the coordinator at the first of the rendezvous's ports that is free. It returns where
// rank 0 itself finds it.
func (jn *joiner) startCoordinator(ctx context.Context) (control.Target, error) {
	node, err := jn.open(control.CoordinatorConfig(jn.controlSettings()))
	if err != nil {
		return control.Target{}, err
	}
	var target control.Target
	var at netip.AddrPort
	ports := jn.ports()
	for _, target = range ports {
		at, err = jn.listen(node, target.Address)
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	local := at
	if at.Addr().IsUnspecified() {
		local = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port())
	}
	if err == nil {
		err = checkOtherPorts(ctx, node, local.Addr(), ports, target)
	}
	if err != nil {
		_ = node.Close()
		if len(ports) > 1 && errors.Is(err, syscall.EADDRINUSE) {
			err = fmt.Errorf("it and its %d spare ports are taken: %w", len(ports)-1, err)
		}
		return control.Target{}, fmt.Errorf("the rendezvous is %s: %w", jn.place.Rendezvous, err)
	}
	jn.coordinator = control.StartCoordinator(node, control.Terms{
		Size: jn.place.Size, Run: target.Run, OneHost: jn.loopbackOnly(),
		Partial: jn.cfg.Partial, ReleasePort: jn.place.BorrowedPort,
	})
	name, _, _ := net.SplitHostPort(target.Address)
	jn.place.Rendezvous = net.JoinHostPort(name, strconv.Itoa(int(at.Port())))
	if jn.cfg.Listening != nil {
		jn.cfg.Listening(net.TCPAddrFromAddrPort(at))
	}
	target.Address = local.String()
	return target, nil
}

// checkOtherPorts fails if one of the ports that rank 0 has not chosen has a coordinator with this job's id and
// credentials. The other ranks try all the ports, and would join that one. ip is an address of this host.
func checkOtherPorts(
	ctx context.Context, node peer.Node, ip netip.Addr, ports []control.Target, chosen control.Target,
) error {
	var others []control.Target
	for _, target := range ports {
		if target != chosen {
			_, port, _ := net.SplitHostPort(target.Address)
			others = append(others, control.Target{Address: net.JoinHostPort(ip.String(), port), Run: target.Run})
		}
	}
	rival, found := control.FindRival(ctx, node, others)
	if !found {
		return nil
	}
	return fmt.Errorf("another rank 0 with this job's id and credentials listens at %s, and the other ranks would "+
		"join it: end that process, or give this job its own MASTER_PORT or --rdzv-id", rival.Address)
}

// listen has the coordinator's node listen at a rendezvous. It listens on all addresses if that is a name,
// since a name may resolve to loopback on its own host or belong to a service that is not up yet. It does the
// same if it cannot bind the given address, which may be that of a gateway that forwards connections.
func (jn *joiner) listen(node peer.Node, rendezvous string) (netip.AddrPort, error) {
	if jn.loopbackOnly() {
		return node.Listen(rendezvous)
	}
	name, port, _ := net.SplitHostPort(rendezvous)
	if ip, err := netip.ParseAddr(name); err == nil && !ip.IsUnspecified() && !ip.IsLoopback() {
		at, err := node.Listen(rendezvous)
		if !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return netip.AddrPortFrom(at.Addr().WithZone(ip.Zone()), at.Port()), err // A listener may omit its zone.
		}
	}
	return node.Listen(net.JoinHostPort("", port))
}
