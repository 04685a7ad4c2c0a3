package ofi

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// Provider returns the transport. It gives a rail up that holds a packet back for timeout.
func Provider(timeout time.Duration) transport.Provider {
	return transport.Provider{
		Name:    "ofi",
		Probe:   func() error { return headroom.Probe(probe) },
		Connect: func(s transport.Setup) (transport.Link, error) { return connect(s, timeout) },
	}
}

func probe() error {
	return withOffer(context.Background(), "", func(libfabric.Offer) error { return nil })
}

// findFabric looks for hardware that only libfabric drives, since loading it takes long.
func findFabric() error {
	devices, devicesErr := os.ReadDir("/sys/class/infiniband")
	slingshot, slingshotErr := os.ReadDir("/sys/class/cxi")
	if len(slingshot) > 0 || slices.ContainsFunc(devices, needsLibfabric) {
		return nil
	}
	for _, err := range []error{devicesErr, slingshotErr} {
		if headroom.IsShortage(err) {
			return err
		}
	}
	return errors.New("this host has no EFA, Slingshot or Omni-Path device; FI_PROVIDER selects another provider")
}

func needsLibfabric(device os.DirEntry) bool {
	driver, _ := os.Readlink("/sys/class/infiniband/" + device.Name() + "/device/driver")
	return filepath.Base(driver) == "efa" || filepath.Base(driver) == "hfi1"
}

var hardwareProviders = []string{"efa", "cxi", "opx", "psm2"}

// A provider cannot be asked what one endpoint takes. These amounts cover tcp;ofi_rxm, which takes much.
const (
	endpointDescriptors = 16
	endpointMemory      = 128 << 20
)

// libraryLock is full while an endpoint is being made. A wait for the library's own lock would ignore a context.
var libraryLock = make(chan struct{}, 1)

// withOffer calls f with libfabric's description of the endpoint to use. A provider that the user has chosen
// is asked for one on host, this side's IP address in the handshake, if it uses such addresses.
func withOffer(ctx context.Context, host string, f func(libfabric.Offer) error) error {
	chosen := os.Getenv("FI_PROVIDER")
	if chosen == "" {
		if err := findFabric(); err != nil {
			return err
		}
	}
	select {
	case libraryLock <- struct{}{}:
		defer func() { <-libraryLock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// A provider that meets a shortage offers nothing, and does not say why. If that happens while it loads,
	// it never recovers.
	if err := headroom.Descriptors(endpointDescriptors); err != nil {
		return err
	}
	if err := headroom.Memory(endpointMemory); err != nil {
		return err
	}
	if err := libfabric.Load(); err != nil {
		return err
	}
	found := false
	pick := func(offers []libfabric.Offer) error {
		for _, o := range offers {
			found = chosen != "" || slices.Contains(hardwareProviders, o.Provider)
			if found {
				return f(o)
			}
		}
		return errors.New("libfabric has no provider for this host's fabric")
	}
	if chosen != "" && host != "" && !slices.Contains(hardwareProviders, chosen) {
		if err := libfabric.Offers(host, packet.PacketSize, pick); found {
			return err
		}
	}
	err := libfabric.Offers("", packet.PacketSize, pick)
	if err != nil && !found && chosen != "" {
		return fmt.Errorf("FI_PROVIDER=%s offers no reliable datagrams here: %w", chosen, err)
	}
	return err
}

func connect(s transport.Setup, timeout time.Duration) (transport.Link, error) {
	port := new(packet.Port)
	link, err := port.New(s)
	if err != nil {
		return nil, err
	}
	link.Timeout, link.OnClose = timeout, port.Close
	link.LimitWindow(window)
	var r *endpointRail
	var provider string
	err = withOffer(s.Context, s.Local().String(), func(o libfabric.Offer) (err error) {
		provider = o.Provider
		r, err = newRail(o, port, link)
		return err
	})
	if err == nil {
		err = link.Add(r)
	}
	if err == nil {
		link.Mask, err = r.exchangeAddresses(s, provider)
	}
	if err == nil {
		err = r.testPath(s.Context)
	}
	if err != nil {
		link.Close()
		return nil, err
	}
	return link, nil
}

// exchangeAddresses connects the endpoint to the peer's, and returns the link's mask. Each side's token is
// its provider's name, a zero, its random share of the mask, and its address.
func (r *endpointRail) exchangeAddresses(s transport.Setup, provider string) (mask uint64, err error) {
	name, err := r.endpoint.Name()
	if err != nil {
		return 0, err
	}
	var share [8]byte
	_, _ = rand.Read(share[:]) // never fails
	mine := slices.Concat([]byte(provider), []byte{0}, share[:], name)
	if !s.Dialled {
		if err := s.Tokens.SendToken(mine); err != nil {
			return 0, err
		}
	}
	token, err := s.Tokens.ReceiveToken()
	if err != nil {
		return 0, err
	}
	theirs, peer, err := parseToken(token, provider)
	if err != nil {
		return 0, err
	}
	err = r.endpoint.Connect(peer)
	if err == nil && s.Dialled {
		err = s.Tokens.SendToken(mine)
	}
	return binary.LittleEndian.Uint64(share[:]) ^ theirs, err
}

// parseToken reads the token of a peer, which must have the same provider.
func parseToken(token []byte, provider string) (share uint64, address []byte, err error) {
	theirs, rest, _ := bytes.Cut(token, []byte{0})
	if string(theirs) != provider {
		return 0, nil, fmt.Errorf("one side has the provider %s, and the other %s",
			provider, wire.Printable(string(theirs)))
	} else if len(rest) < 8 {
		return 0, nil, errors.New("the peer's token is malformed")
	}
	return binary.LittleEndian.Uint64(rest), rest[8:], nil
}

// maxTestWait bounds the wait for a route that may not exist.
const maxTestWait = 3 * time.Second

// testPath returns when a test packet has gone each way. Some providers connect only now.
func (r *endpointRail) testPath(ctx context.Context) error {
	test, key, err := r.link.TestPacket(r, false)
	if err != nil {
		return err
	}
	sent, heard := false, false
	for began := sys.Now(); !sent || !heard || r.Sending(); time.Sleep(50 * time.Microsecond) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if !sent {
			_, sent = r.Send(test, key, false)
		}
		packets, err := r.Poll(nil)
		for _, p := range packets {
			heard = true
			r.Repost(p.ID)
		}
		if err != nil {
			return err
		} else if sys.Now()-began > maxTestWait {
			return fmt.Errorf("no packet crossed %s within %v; a firewall or a security group may be in the way",
				r.name, maxTestWait)
		}
	}
	return nil
}
