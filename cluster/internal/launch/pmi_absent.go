package launch

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/cluster/internal/launch/pmi"
)

const (
	searchTimeout = 2 * time.Second        // Bounds findAbsent, and announce once its context has ended.
	listWait      = 250 * time.Millisecond // The pause between look-ups of another rank's list of absent ranks.
	listLookups   = 4                      // How many such look-ups a rank makes before it searches by itself.
	maxAbsent     = 32                     // The most ranks that a list names.
	maxListBytes  = 255                    // The longest value that can be published, in bytes.

	arrivalName = "weft-here-"
	absentName  = "weft-absent"
)

// arrivals finds the ranks that keep a barrier waiting, which PMI does not tell. The ranks that wait announce
// themselves in the launcher's name service, which works during a barrier.
type arrivals struct {
	client     *pmi.Client
	rank, size int
}

// announce publishes that this rank has arrived. It works even if the context has ended, so that this rank is
// not taken for absent.
func (a arrivals) announce(ctx context.Context) error {
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), searchTimeout)
		defer cancel()
	}
	return a.client.Publish(ctx, arrivalName+strconv.Itoa(a.rank), "1")
}

// findAbsent returns the lowest ranks that have not announced themselves, as many as it finds within
// searchTimeout. If every rank looked up every other, a large job would swamp the launcher. So the lowest rank
// that has arrived searches and publishes its list, and the others check only the ranks on that list.
func (a arrivals) findAbsent(ctx context.Context) (absent []int) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), searchTimeout)
	defer cancel()
	if missing, err := a.missing(ctx, a.rank); missing || err != nil {
		return nil // Even this rank is not found, so the name service does not work.
	}
	asked := false
	for rank := 0; rank < a.size && len(absent) < maxAbsent; rank++ {
		missing, err := a.missing(ctx, rank)
		switch {
		case err != nil:
			return absent
		case missing:
			absent = append(absent, rank)
		case rank < a.rank && !asked:
			asked = true
			if named := a.checkPublished(ctx); len(named) > 0 {
				return named
			}
		}
	}
	var words []string
	for _, rank := range absent {
		words = append(words, strconv.Itoa(rank))
	}
	if text := strings.Join(words, ","); !asked && text != "" && len(text) <= maxListBytes {
		_ = a.client.Publish(ctx, absentName, text) // If this fails, the others search by themselves.
	}
	return absent
}

func (a arrivals) missing(ctx context.Context, rank int) (bool, error) {
	_, err := a.client.Lookup(ctx, arrivalName+strconv.Itoa(rank))
	if errors.Is(err, pmi.ErrRefused) {
		return true, nil
	}
	return false, err
}

// checkPublished returns the ranks that another rank has listed as absent, and that still are.
func (a arrivals) checkPublished(ctx context.Context) (absent []int) {
	text, err := a.client.Lookup(ctx, absentName)
	for i := 1; i < listLookups && errors.Is(err, pmi.ErrRefused); i++ {
		select {
		case <-ctx.Done():
		case <-time.After(listWait):
		}
		text, err = a.client.Lookup(ctx, absentName)
	}
	for word := range strings.SplitSeq(text, ",") {
		if rank, err := strconv.Atoi(word); err == nil && rank >= 0 && rank < a.size && len(absent) < maxAbsent {
			if missing, _ := a.missing(ctx, rank); missing {
				absent = append(absent, rank)
			}
		}
	}
	slices.Sort(absent)
	return slices.Compact(absent)
}
