package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/gpu"
)

// tryGPUPeers has each GPU read a test pattern from each other. It leaves out those that processes cannot share.
func (h *host) tryGPUPeers(ctx context.Context, limit time.Duration) []Finding {
	var ordinals []int
	for ordinal, g := range h.gpus {
		if g.Mode == 0 {
			ordinals = append(ordinals, ordinal)
		}
	}
	if len(ordinals) < 2 {
		return nil
	}
	var all []Finding
	for _, reader := range ordinals {
		c, results := check{"gpu-peers", gpuName(reader)}, map[int]error{}
		for _, owner := range ordinals {
			if owner == reader {
				continue
			}
			result, err := withTimeout(ctx, limit, func() (peerResult, error) { return tryGPUPeer(reader, owner) })
			if errors.As(err, new(hungError)) {
				return append(all, c.saw(Failure, "reading %s: %v", gpuName(owner), err).cure(hungDriver))
			} else if err != nil {
				return append(all, c.saw(Unknown, "%v", err))
			}
			results[owner] = result.err
		}
		all = append(all, judgeGPUPeers(c, ordinals, results))
	}
	return all
}

// peerResult is the outcome of a test that could be run.
type peerResult struct{ err error }

func tryGPUPeer(reader, owner int) (peerResult, error) {
	var devices [2]*gpu.Device
	for i, ordinal := range []int{reader, owner} {
		var err error
		devices[i], err = gpu.Open(ordinal)
		if err != nil {
			return peerResult{}, fmt.Errorf("%s cannot be opened: %w", gpuName(ordinal), err)
		}
	}
	return peerResult{devices[0].TestPeer(devices[1])}, nil
}

// judgeGPUPeers judges one GPU's reads of the others, whose results are given by ordinal.
func judgeGPUPeers(c check, ordinals []int, results map[int]error) Finding {
	var good, broken, absent []string
	for _, ordinal := range ordinals {
		err, tried := results[ordinal]
		switch {
		case !tried:
		case err == nil:
			good = append(good, gpuName(ordinal))
		case errors.Is(err, gpu.ErrWrongBytes):
			broken = append(broken, gpuName(ordinal))
		default:
			absent = append(absent, err.Error())
		}
	}
	switch {
	case len(broken) > 0:
		return c.saw(Warning, "it reads wrong bytes from %s, so Weft stages those transfers", strings.Join(broken, ", ")).
			cure("Boot with iommu=pt or with the IOMMU off, and turn ACS off on the PCIe switches. " +
				"Until then, other libraries' peer access may corrupt data.")
	case len(absent) > 0:
		return c.saw(Note, "some transfers are staged: %s", strings.Join(absent, "; "))
	}
	return c.saw(OK, "it reads %s directly", strings.Join(good, ", "))
}
