package libfabric

import (
	"errors"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Hints says what an endpoint must be able to do, beside tagged messages.
type Hints struct {
	Host       string // Unless it is empty, the endpoint is on this local address.
	MaxMessage int
	Depth      int  // No queue need hold more operations than this.
	RMA        bool // It has reads, and writes that complete when they have been delivered.
	GPU        bool // Its buffers may lie in CUDA's memory.
}

// Offer is one result of fi_getinfo: an endpoint that a provider can make. It is never freed.
type Offer struct {
	Provider, Fabric, Domain  string
	Protocol, ProtocolVersion uint32
	Rate                      int // It is in Gb/s, or 0 if it is not known.

	version uint32 // This is the provider's own.
	info    *info
}

// ErrNoOffer says that no provider has what was asked for.
var ErrNoOffer error = codeError(errNoData)

// Offers returns what the providers offer, best first. The caller should keep the result, and not ask again.
func Offers(h Hints) ([]Offer, error) {
	defer ffi.KeepSignals()() // Some providers start only in fi_getinfo.
	defer library.settings.Show()()
	hints := library.Find("fi_dupinfo").Call(0)
	if hints == 0 {
		return nil, errors.New("fi_allocinfo: out of memory")
	}
	defer library.Find("fi_freeinfo").Call(hints)
	h.fill(ffi.At[info](hints))

	var node *byte
	var flags, list uintptr
	if h.Host != "" {
		node, flags = &append([]byte(h.Host), 0)[0], source
	}
	result := library.Find("fi_getinfo").Call(
		library.version, uintptr(unsafe.Pointer(node)), 0, flags, hints, uintptr(unsafe.Pointer(&list)))
	if err := failure("fi_getinfo", result); err != nil {
		return nil, err
	}
	var offers []Offer
	for at := list; at != 0; at = ffi.At[info](at).next {
		o := describe(ffi.At[info](at))
		o.trim(h)
		offers = append(offers, o)
	}
	return offers, nil
}

func (h Hints) fill(hints *info) {
	hints.caps, hints.mode = capTagged, contexts
	endpoint, domain := ffi.At[endpointAttr](hints.endpoint), ffi.At[domainAttr](hints.domainAttr)
	endpoint.kind, endpoint.maxMessage = reliableDatagram, uintptr(h.MaxMessage)
	domain.threading, domain.resources, domain.mrMode = threadSafe, managedResources, mrModes
	if h.RMA {
		hints.caps |= capRMA
		ffi.At[queueAttr](hints.tx).opFlags = deliveryComplete
	}
	if h.GPU {
		hints.caps |= capHMEM
		domain.mrMode |= mrHMEM
	}
}

func describe(i *info) Offer {
	fabric, endpoint := ffi.At[fabricAttr](i.fabricAttr), ffi.At[endpointAttr](i.endpoint)
	o := Offer{
		Provider: ffi.String(fabric.provider), Fabric: ffi.String(fabric.name),
		Domain:   ffi.String(ffi.At[domainAttr](i.domainAttr).name),
		Protocol: endpoint.protocol, ProtocolVersion: endpoint.protocolVersion, version: fabric.version, info: i,
	}
	if i.nic != 0 && ffi.At[nic](i.nic).link != 0 {
		o.Rate = int(ffi.At[linkAttr](ffi.At[nic](i.nic).link).speed / 1e9)
	}
	return o
}

// trim takes from an offer what Weft has no use for.
func (o Offer) trim(h Hints) {
	tx, rx := ffi.At[queueAttr](o.info.tx), ffi.At[queueAttr](o.info.rx)
	tx.size, rx.size = min(tx.size, uintptr(h.Depth)), min(rx.size, uintptr(h.Depth)) // EFA's pools follow these.
	tx.opFlags &^= deliveryComplete                                                   // Each write asks for it.
	if o.Provider == "efa" {
		// Its own path through shared memory would install signal handlers and create files. Its MR cache is
		// off for a program that registers its buffers.
		o.info.caps = o.info.caps&^capLocalComm | capFarComm
		o.attributes().mrMode |= mrLocal
	}
}

func (o Offer) attributes() *domainAttr { return ffi.At[domainAttr](o.info.domainAttr) }

// SendDepth returns how many sends an endpoint takes at once. It is at most Hints.Depth, and 0 if it is not known.
func (o Offer) SendDepth() int { return int(ffi.At[queueAttr](o.info.tx).size) }

// ReachesGPU reports whether the offer was asked for with Hints.GPU, and has that.
func (o Offer) ReachesGPU() bool { return o.info.caps&capHMEM != 0 }

// BindsRegions reports whether a registration for peers would belong to one endpoint, and end with it.
func (o Offer) BindsRegions() bool { return o.attributes().mrMode&mrEndpoint != 0 }

// BindsBuffers is BindsRegions for the registrations that this side's own operations need.
func (o Offer) BindsBuffers() bool { return o.BindsRegions() && o.attributes().mrMode&mrLocal != 0 }
