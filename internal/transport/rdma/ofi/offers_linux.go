package ofi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// findFabric looks for hardware that only libfabric drives, since loading it takes long. It returns the name of
// that hardware's kernel driver.
func findFabric() (driver string, err error) {
	if err := headroom.Descriptors(1); err != nil { // A folder that cannot be opened looks empty.
		return "", err
	}
	if driver = topology.Self.Fabric(); driver == "" {
		return "", errors.New("this host has no EFA, Slingshot or Omni-Path device; FI_PROVIDER selects another provider")
	}
	return driver, nil
}

func isHardware(provider string) bool {
	return slices.Contains([]string{"efa", "cxi", "opx", "psm2"}, provider)
}

// A provider cannot be asked what one endpoint takes. These amounts cover tcp;ofi_rxm, which takes much.
const (
	endpointDescriptors = 16
	endpointMemory      = 128 << 20
)

// checkHeadroom fails unless the process has room for one more endpoint. A provider that meets a shortage offers
// nothing, and does not say why. If that happens while it loads, it never recovers.
func checkHeadroom() error {
	if err := headroom.Descriptors(endpointDescriptors); err != nil {
		return err
	}
	return headroom.Memory(endpointMemory)
}

// turn is a lock, for which a wait ends with its context.
type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) end() { <-t }

// answers keeps what libfabric has offered, since asking is slow. It has a few entries for each local address.
var answers = struct {
	turn
	offers map[libfabric.Hints][]libfabric.Offer
}{make(turn, 1), map[libfabric.Hints][]libfabric.Offer{}}

// ask loads libfabric, and returns its offers. The caller must not change the list.
func ask(ctx context.Context, hints libfabric.Hints, forEFA bool) ([]libfabric.Offer, error) {
	if err := answers.take(ctx); err != nil {
		return nil, err
	}
	defer answers.end()
	if offers, known := answers.offers[hints]; known {
		return offers, nil
	}
	if err := checkHeadroom(); err != nil {
		return nil, err
	}
	if err := libfabric.Load(forEFA); err != nil {
		return nil, err
	}
	offers, err := libfabric.Offers(hints)
	if err == nil || hints.RMA && errors.Is(err, libfabric.ErrNoOffer) {
		answers.offers[hints] = offers
		return offers, nil
	}
	return nil, err
}

// option is a device that a rail could use.
type option struct {
	libfabric.Offer
	host string // The offer was asked for on this address, unless it is empty.
}

// device returns the name by which the system and Config.Devices know the device.
func (o option) device() string { return strings.TrimSuffix(o.Domain, "-rdm") }

func (o option) String() string { return o.Provider + ", " + o.device() }

// packetHints ask for an endpoint that can carry packets.
var packetHints = libfabric.Hints{MaxMessage: packet.PacketSize, Depth: packetDepth}

// allOptions lists the devices of the provider that a node would use, and fails if there are none.
func allOptions(ctx context.Context) ([]option, error) {
	chosen := os.Getenv("FI_PROVIDER")
	driver := chosen
	if chosen == "" {
		var err error
		if driver, err = findFabric(); err != nil {
			return nil, err
		}
	}
	offers, err := ask(ctx, packetHints, driver == "efa")
	if errors.Is(err, libfabric.ErrNoOffer) && chosen != "" {
		return nil, fmt.Errorf("FI_PROVIDER=%s offers no tagged, reliable datagrams here: %w", chosen, err)
	}
	if err != nil && !errors.Is(err, libfabric.ErrNoOffer) {
		return nil, err
	}
	all := distinct(offers, chosen != "")
	if len(all) == 0 {
		return nil, errors.New("libfabric has no provider for this host's fabric")
	}
	return all, nil
}

// deviceNames lists the names by which Config.Devices can select the provider's devices.
func deviceNames() (names []string) {
	all, _ := allOptions(context.Background()) // The probe has reported this error.
	for _, o := range all {
		names = append(names, o.device(), o.Domain)
	}
	return names
}

// options lists the devices that a node may use, best first, and fails if there are none. host is this side's IP
// address in the handshake, or empty.
func (cfg Config) options(ctx context.Context, host string) ([]option, error) {
	all, err := allOptions(ctx)
	if err != nil {
		return nil, err
	}
	named := slices.DeleteFunc(slices.Clone(all), func(o option) bool { return !cfg.names(o) })
	switch hardware := isHardware(all[0].Provider); {
	case len(named) > 0:
		return cfg.nearestFirst(named), nil
	case hardware && len(cfg.Devices) > 0:
		return nil, fmt.Errorf("the setting Devices names none of the provider's devices, such as %s", all[0].device())
	case hardware:
		return cfg.nearestFirst(all), nil
	}
	// The other providers run over IP, or can. The address of the handshake is one that the peer can reach.
	if host != "" {
		hints := packetHints
		hints.Host = host
		offers, err := ask(ctx, hints, false) // A provider that has no such addresses fails.
		if headroom.IsShortage(err) || ctx.Err() != nil {
			return nil, cmp.Or(err, ctx.Err())
		}
		if len(offers) > 0 {
			return []option{{offers[0], host}}, nil
		}
	}
	return all[:1], nil
}

// distinct returns the first offer for each device of the best provider. With anyProvider that need not be one
// for a fabric of its own.
func distinct(offers []libfabric.Offer, anyProvider bool) (all []option) {
	for _, o := range offers {
		switch {
		case !anyProvider && !isHardware(o.Provider):
		case len(all) > 0 && protocolOf(o) != protocolOf(all[0].Offer):
		case !slices.ContainsFunc(all, func(other option) bool { return other.Domain == o.Domain }):
			all = append(all, option{Offer: o})
		}
	}
	return all
}

// names reports whether Devices has an entry for o. A port or an index in it is for verbs.
func (cfg Config) names(o option) bool {
	return slices.ContainsFunc(cfg.Devices, func(entry string) bool {
		name, _, _ := strings.Cut(entry, ":")
		return name == o.device() || name == o.Domain
	})
}

func (cfg Config) nearestFirst(options []option) (ordered []option) {
	var cards []string
	for _, o := range options {
		class := "infiniband"
		if o.Provider == "cxi" {
			class = "cxi"
		}
		cards = append(cards, "/sys/class/"+class+"/"+o.device())
	}
	for _, card := range topology.Order(cards, cfg.Rails) {
		ordered = append(ordered, options[card.Index])
	}
	return ordered
}

// bulkOffer is the offer of an endpoint for large transfers, or why a device has none.
type bulkOffer struct {
	libfabric.Offer
	refusal error
}

var errNoBulk = errors.New("the libfabric provider has no reads and writes of the kind that Weft needs")

func (o option) bulkOffer(ctx context.Context) (bulkOffer, error) {
	hints := libfabric.Hints{Host: o.host, MaxMessage: maxPiece, Depth: bulkDepth, RMA: true}
	// A provider in software would only copy a GPU's memory, as Weft does.
	for _, gpu := range slices.Compact([]bool{isHardware(o.Provider), false}) {
		hints.GPU = gpu
		offers, err := ask(ctx, hints, false)
		if err != nil {
			return bulkOffer{}, err
		}
		for _, bulk := range offers {
			same := protocolOf(bulk) == protocolOf(o.Offer) && bulk.Fabric == o.Fabric && bulk.Domain == o.Domain
			if same && !bulk.BindsBuffers() {
				return bulkOffer{bulk, bulk.CheckLargeMessages()}, nil
			}
		}
	}
	return bulkOffer{refusal: errNoBulk}, nil
}

// protocol is what two endpoints must agree on, before either sends the other a packet.
type protocol struct {
	Provider string `json:"provider"`
	Fabric   string `json:"fabric,omitempty"`
	Number   uint32 `json:"number"`
	Version  uint32 `json:"version"`
}

func protocolOf(o libfabric.Offer) protocol {
	p := protocol{Provider: o.Provider, Number: o.Protocol, Version: o.ProtocolVersion}
	if o.Provider == "efa" { // The others name their fabric after a subnet or a card.
		p.Fabric = o.Fabric
	}
	return p
}

func (p protocol) String() string {
	text := fmt.Sprintf("the provider %s with protocol %d, version %d", p.Provider, p.Number, p.Version)
	if p.Fabric != "" {
		text += ", on the fabric " + p.Fabric
	}
	return text
}
