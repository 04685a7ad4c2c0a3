package doctor

import (
	"context"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// probe adds what only Weft itself and the native libraries can say.
func (h *host) probe(ctx context.Context, limit time.Duration) {
	h.paths, h.pathsErr = within(ctx, limit, func() ([]weft.Transport, error) { return weft.Transports(weft.Config{}) })
	if cards := h.cardsInUse(); len(cards) > 0 || h.getenv("WEFT_LIBIBVERBS") != "" {
		h.verbs, h.verbsErr = within(ctx, limit, func() (map[string]opened, error) { return openCards(cards) })
		h.verbsDMABuf = h.verbsErr == nil && ibverbs.HasDMABuf()
	}
	h.gpus, h.cudaErr = within(ctx, limit, libcuda.List)
}

func openCards(cards []card) (map[string]opened, error) {
	if err := ibverbs.Load(); err != nil {
		return nil, err
	}
	all := map[string]opened{}
	listed, _ := ibverbs.List() // it fails if the kernel offers no device files, which is found apart
	for _, info := range listed {
		for _, c := range cards {
			if c.name == info.Name {
				all[c.name] = openCard(c)
			}
		}
	}
	return all, nil
}

func openCard(c card) opened {
	d, err := ibverbs.Open(c.name)
	if err != nil {
		return opened{err: err}
	}
	defer d.Close()
	mtus := map[int]mtu{}
	for _, p := range c.ports {
		if state, err := d.Port(p.number); err == nil {
			mtus[p.number] = mtu{active: 128 << (state.MTU & 7), most: 128 << (state.MaxMTU & 7)}
		}
	}
	return opened{mtus: mtus}
}
