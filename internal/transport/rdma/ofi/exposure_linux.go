package ofi

import (
	"sync"

	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// With a provider that IsStateless, each bulkEndpoint has a provider's domain of its own. A region is registered
// with each of those under the same key, so that the peers' keys stay good.

// exposures has the regions of such a bulkDomain, and their registrations.
type exposures struct {
	mu      sync.Mutex
	regions map[uint64]exposure // They are found by their keys.
	domains map[*libfabric.Domain]map[uint64]libfabric.MR
}

type exposure struct {
	memory libfabric.Memory
	access libfabric.Access
}

// add registers a region with every domain, now and later, until the result is closed.
func (x *exposures) add(offer libfabric.Offer, memory libfabric.Memory, access libfabric.Access) (mrcache.MR, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, taken := x.regions[memory.Key]; taken || memory.Key == 0; _, taken = x.regions[memory.Key] {
		memory.Key = offer.RandomKey()
	}
	for domain, mrs := range x.domains {
		mr, err := domain.Register(memory, access)
		if err != nil {
			x.remove(memory.Key)
			return mrcache.MR{}, err
		}
		mrs[memory.Key] = mr
	}
	if x.regions == nil {
		x.regions = map[uint64]exposure{}
	}
	x.regions[memory.Key] = exposure{memory, access}
	return mrcache.MR{Base: offer.Base(memory), Key: memory.Key, Close: func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.remove(memory.Key)
	}}, nil
}

func (x *exposures) remove(key uint64) {
	delete(x.regions, key)
	for _, mrs := range x.domains {
		mrs[key].Close()
		delete(mrs, key)
	}
}

// openDomain opens a domain that has every region.
func (x *exposures) openDomain(offer libfabric.Offer) (*libfabric.Domain, error) {
	domain, err := offer.Open()
	if err != nil {
		return nil, err
	}
	if err := x.fill(domain); err != nil {
		x.closeDomain(domain)
		return nil, err
	}
	return domain, nil
}

func (x *exposures) fill(domain *libfabric.Domain) (err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.domains == nil {
		x.domains = map[*libfabric.Domain]map[uint64]libfabric.MR{}
	}
	mrs := map[uint64]libfabric.MR{}
	x.domains[domain] = mrs
	for key, region := range x.regions {
		if mrs[key], err = domain.Register(region.memory, region.access); err != nil {
			return err
		}
	}
	return nil
}

// closeDomain undoes openDomain, after the domain's endpoint has been closed.
func (x *exposures) closeDomain(domain *libfabric.Domain) {
	x.mu.Lock()
	mrs := x.domains[domain]
	delete(x.domains, domain)
	x.mu.Unlock()
	for _, mr := range mrs {
		mr.Close()
	}
	domain.Close()
}
