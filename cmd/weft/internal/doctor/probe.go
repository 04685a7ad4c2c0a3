package doctor

import (
	"context"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// probe adds the facts that come from Weft itself and from the native libraries.
func (h *host) probe(ctx context.Context, limit time.Duration) {
	h.paths, h.pathsErr = withTimeout(ctx, limit, func() ([]weft.Transport, error) {
		return weft.Transports(weft.Config{})
	})
	if cards := h.cardsInUse(); len(cards) > 0 || h.getenv("WEFT_LIBIBVERBS") != "" {
		h.verbs, h.verbsErr = withTimeout(ctx, limit, func() (map[string]verbsDevice, error) { return openCards(cards) })
		h.verbsDMABuf = h.verbsErr == nil && ibverbs.HasDMABuf()
	}
	h.gpus, h.cudaErr = withTimeout(ctx, limit, libcuda.List)
}

func openCards(cards []card) (map[string]verbsDevice, error) {
	if err := ibverbs.Load(); err != nil {
		return nil, err
	}
	all := map[string]verbsDevice{}
	listed, _ := ibverbs.List() // List fails if there are no device files, which judgeAccess reports.
	for _, info := range listed {
		for _, c := range cards {
			if c.name == info.Name {
				all[c.name] = openCard(c)
			}
		}
	}
	return all, nil
}

func openCard(c card) verbsDevice {
	d, err := ibverbs.Open(c.name)
	if err != nil {
		return verbsDevice{err: err}
	}
	defer d.Close()
	mtus := map[int]mtu{}
	for _, p := range c.ports {
		if state, err := d.Port(p.number); err == nil {
			mtus[p.number] = mtu{active: 128 << (state.MTU & 7), most: 128 << (state.MaxMTU & 7)}
		}
	}
	return verbsDevice{mtus: mtus}
}
