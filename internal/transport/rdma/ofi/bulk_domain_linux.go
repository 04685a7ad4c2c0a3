package ofi

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// Host memory that is not worth registering, or cannot be registered, goes through bounce buffers.
	bounceBuffers = 128
	bounceSize    = 8 << 10

	// When an endpoint has had to be closed twice within reopenDelay, there is no other for that long. So the
	// closing of one endpoint cannot keep causing that of its peers'.
	reopenDelay = time.Second
)

// bulkDomain is the domain in which a node registers the program's memory with one device. It is opened at its first
// use, and outlasts its endpoints, so that the peers' keys stay good. It is a localbuf.Device.
type bulkDomain struct {
	node  *node
	offer libfabric.Offer
	cache *mrcache.Cache
	users int // The node's lock guards this count.

	opening  sync.Mutex        // It is held while the domain or an endpoint is opened.
	domain   *libfabric.Domain // It stays nil if the provider IsStateless.
	bounce   []byte
	bounceMR libfabric.MR

	known atomic.Pointer[abilities] // These are the latest endpoint's. It is nil until there has been one.

	exposures exposures

	mu         sync.Mutex
	endpoints  []*bulkEndpoint // All but the last are closing.
	forcedAt   [2]time.Duration
	freeBounce []int
}

// abilities is what only an open endpoint can tell of its device.
type abilities struct {
	libfabric.DeviceRMA
	gpuRefusal error
}

func newBulkDomain(n *node, offer libfabric.Offer) *bulkDomain {
	d := &bulkDomain{node: n, offer: offer}
	d.cache = mrcache.NewCache(d.register)
	return d
}

func (d *bulkDomain) Cache() *mrcache.Cache { return d.cache }

func (d *bulkDomain) Retain() {
	d.node.mu.Lock()
	defer d.node.mu.Unlock()
	d.users++
}

func (d *bulkDomain) Release() {
	n := d.node
	n.mu.Lock()
	d.users--
	last := d.users == 0
	if last {
		n.domains = slices.DeleteFunc(n.domains, func(other *bulkDomain) bool { return other == d })
	}
	n.mu.Unlock()
	if last {
		d.close()
	}
}

func (d *bulkDomain) close() {
	for _, e := range d.allEndpoints() {
		e.close(nil)
	}
	d.cache.Close()
	if d.domain != nil {
		d.bounceMR.Close()
		d.domain.Close()
	}
	if d.bounce != nil {
		headroom.Unmap(d.bounce)
	}
}

// open opens the domain, unless it is open. The caller holds d.opening.
func (d *bulkDomain) open() error {
	if d.bounce != nil {
		return nil
	}
	if err := checkHeadroom(); err != nil {
		return err
	}
	bounce, err := headroom.MapPrivate(bounceBuffers * bounceSize)
	if err != nil {
		return err
	}
	var domain *libfabric.Domain
	if !d.offer.IsStateless() {
		if domain, d.bounceMR, err = openWithBounce(d.offer, bounce); err != nil {
			headroom.Unmap(bounce)
			return err
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.domain, d.bounce = domain, bounce
	for i := range bounceBuffers {
		d.freeBounce = append(d.freeBounce, i)
	}
	return nil
}

func openWithBounce(offer libfabric.Offer, bounce []byte) (*libfabric.Domain, libfabric.MR, error) {
	domain, err := offer.Open()
	if err != nil {
		return nil, libfabric.MR{}, err
	}
	mr, err := domain.Register(libfabric.Memory{Address: mem.AddressOf(bounce), Size: len(bounce)}, readAccess|writeAccess)
	if err != nil {
		domain.Close()
		return nil, libfabric.MR{}, err
	}
	return domain, mr, nil
}

// opened returns the domain, which it opens if need be.
func (d *bulkDomain) opened() (*libfabric.Domain, error) {
	d.mu.Lock()
	domain := d.domain
	d.mu.Unlock()
	if domain != nil {
		return domain, nil
	}
	d.opening.Lock()
	defer d.opening.Unlock()
	err := d.open()
	return d.domain, err
}

func (d *bulkDomain) allEndpoints() []*bulkEndpoint {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.endpoints)
}

// current returns the endpoint that takes new work, or nil.
func (d *bulkDomain) current() *bulkEndpoint {
	d.mu.Lock()
	defer d.mu.Unlock()
	if last := len(d.endpoints) - 1; last >= 0 && !d.endpoints[last].closing.Load() {
		return d.endpoints[last]
	}
	return nil
}

var errPausing = errors.New("the endpoint for large transfers has had to be closed twice within a second")

// openEndpoint sees that there is a current endpoint. That is slow.
func (d *bulkDomain) openEndpoint() error {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.current() != nil {
		return nil
	}
	if d.pausing() {
		return errPausing
	}
	if err := d.open(); err != nil {
		return err
	}
	e, err := newBulkEndpoint(d)
	if err != nil {
		return err
	}
	d.known.Store(&abilities{e.byDevice, e.endpoint.GPURefusal})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = append(d.endpoints, e)
	return nil
}

// abilities opens an endpoint if there has never been one.
func (d *bulkDomain) abilities() (*abilities, error) {
	if d.known.Load() == nil {
		if err := d.openEndpoint(); err != nil {
			return nil, err
		}
	}
	return d.known.Load(), nil
}

// deviceRights returns the rights that peers can safely use on a region, and if those are not both, why.
func (d *bulkDomain) deviceRights() (wire.Rights, error) {
	if !d.offer.RMANeedsDevice() {
		return wire.CanRead | wire.CanWrite, nil
	}
	switch can, err := d.abilities(); {
	case err != nil:
		return 0, err
	case !can.Reads:
		return 0, errEmulated
	case !can.Writes:
		return wire.CanRead, errEmulated
	}
	return wire.CanRead | wire.CanWrite, nil
}

func (d *bulkDomain) pausing() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	earlier, latest := d.forcedAt[0], d.forcedAt[1]
	return earlier != 0 && latest-earlier < reopenDelay && sys.Now()-latest < reopenDelay
}

func (d *bulkDomain) noteForcedClose() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.forcedAt = [2]time.Duration{d.forcedAt[1], sys.Now()}
}

func (d *bulkDomain) forget(e *bulkEndpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = slices.DeleteFunc(d.endpoints, func(other *bulkEndpoint) bool { return other == e })
}

// takeBounce returns a free bounce buffer, or nil.
func (d *bulkDomain) takeBounce() []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	last := len(d.freeBounce) - 1
	if last < 0 {
		return nil
	}
	i := d.freeBounce[last]
	d.freeBounce = d.freeBounce[:last]
	return d.bounce[i*bounceSize:][:bounceSize]
}

// returnBounce undoes takeBounce. buffer may be nil.
func (d *bulkDomain) returnBounce(buffer []byte) {
	if buffer == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.freeBounce = append(d.freeBounce, int(mem.AddressOf(buffer)-mem.AddressOf(d.bounce))/bounceSize)
}

// These are the ways in which this side's operations read a buffer, and write one.
const (
	readAccess  = libfabric.AccessSend | libfabric.AccessWrite
	writeAccess = libfabric.AccessRecv | libfabric.AccessRead
)

// accessFor returns the access of a registration. One for peers has none for this side's operations, since EFA
// lets peers read whatever may be sent.
func accessFor(a mrcache.Access) (access libfabric.Access) {
	if a.Remote == 0 && a.Write {
		return readAccess | writeAccess
	}
	if a.Remote == 0 {
		return readAccess
	}
	if a.Remote&wire.CanRead != 0 {
		access |= libfabric.AccessRemoteRead
	}
	if a.Remote&wire.CanWrite != 0 {
		access |= libfabric.AccessRemoteWrite
	}
	return access
}

// register makes a registration for the domain's MR cache.
func (d *bulkDomain) register(r mrcache.Range, a mrcache.Access) (mrcache.MR, error) {
	mr, err := d.registerFor(r, accessFor(a))
	if err != nil {
		return mrcache.MR{}, fmt.Errorf("%v cannot register the memory: %w", option{Offer: d.offer}, err)
	}
	if deregister := mr.Close; a.Remote != 0 && !d.offer.RMANeedsDevice() {
		mr.Close = func() {
			deregister()
			d.stopAccesses()
		}
	}
	return mr, nil
}

func (d *bulkDomain) registerFor(r mrcache.Range, access libfabric.Access) (mrcache.MR, error) {
	where := libfabric.Memory{Address: r.Address, Size: r.Size}
	if err := d.checkMemory(r, access); err != nil {
		return mrcache.MR{}, err
	}
	if d.offer.IsStateless() {
		if access&^(readAccess|writeAccess) == 0 {
			return mrcache.MR{Close: func() {}}, nil
		}
		return d.exposures.add(d.offer, where, access)
	}
	domain, err := d.opened()
	if err != nil {
		return mrcache.MR{}, err
	}
	var mr libfabric.MR
	if r.GPU != nil {
		mr, err = registerGPU(domain, r, access)
	} else {
		mr, err = domain.Register(where, access)
	}
	return mrcache.MR{Base: mr.Base, Descriptor: uintptr(mr.Descriptor), Key: mr.Key, Close: mr.Close}, err
}

// checkMemory fails unless the provider may be given r. One in software accepts any address, and would crash the
// process on a bad one.
func (d *bulkDomain) checkMemory(r mrcache.Range, access libfabric.Access) error {
	if r.GPU != nil {
		return d.checkGPU()
	}
	written := access&(writeAccess|libfabric.AccessRemoteWrite) != 0
	return sys.Populate(r.Address, r.Size, written)
}

var errNoHMEM = errors.New("the libfabric provider does not reach a GPU's memory")

// checkGPU fails unless the provider may be given GPU memory. It opens an endpoint if only that can tell.
func (d *bulkDomain) checkGPU() error {
	if !d.offer.ReachesGPU() {
		return errNoHMEM
	}
	if !d.offer.MayCallCUDA() {
		return nil
	}
	can, err := d.abilities()
	if err != nil {
		return err
	}
	return can.gpuRefusal
}

// registerGPU registers GPU memory by dma-buf, or failing that, leaves the way to the provider.
func registerGPU(domain *libfabric.Domain, r mrcache.Range, access libfabric.Access) (libfabric.MR, error) {
	where := libfabric.Memory{Address: r.Address, Size: r.Size, OnGPU: true}
	if numbered, ok := r.GPU.(interface{ Index() int }); ok {
		where.Ordinal = numbered.Index()
	}
	fd, offset, byFile := r.DMABuf()
	if byFile == nil {
		var mr libfabric.MR
		mr, byFile = domain.RegisterDMABuf(where, access, fd, offset)
		sys.Close(fd)
		if byFile == nil {
			return mr, nil
		}
	}
	mr, err := domain.Register(where, access)
	if err != nil {
		return mr, fmt.Errorf("GPUDirect works neither by dma-buf (%w) nor by address (%w)", byFile, err)
	}
	return mr, nil
}

// stopAccesses follows the end of a region's registration. A provider that serves a read or a write in software
// checks its key only at the start, so one that is under way would go on. A peer may have begun one unannounced.
func (d *bulkDomain) stopAccesses() {
	for _, e := range d.allEndpoints() {
		e.forceClose(nil)
	}
}
