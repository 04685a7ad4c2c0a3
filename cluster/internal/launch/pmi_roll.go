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
	rollTime    = 2 * time.Second        // bounds signing, and calling
	verdictWait = 250 * time.Millisecond // between looks for another rank's verdict
	verdictTurn = 4                      // looks, before a rank calls the roll itself
	maxAbsent   = 32
	maxVerdict  = 255 // bytes of a published value

	signatureName = "weft-here-"
	verdictName   = "weft-absent"
)

// roll finds the ranks that keep a barrier waiting, which PMI does not tell. Those that wait
// sign it in the launcher's name service, which works during a barrier.
type roll struct {
	client     *pmi.Client
	rank, size int
}

// sign works even if the context has ended, so that this rank is not taken for absent.
func (r roll) sign(ctx context.Context) error {
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), rollTime)
		defer cancel()
	}
	return r.client.Publish(ctx, signatureName+strconv.Itoa(r.rank), "1")
}

// call returns the lowest ranks that have not signed, as far as it gets in its time. If every
// rank looked up every other, a large job would swamp the launcher. So the lowest that has
// signed does it and publishes its verdict, and the others check only the ranks named there.
func (r roll) call(ctx context.Context) (absent []int) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollTime)
	defer cancel()
	if missing, err := r.missing(ctx, r.rank); missing || err != nil {
		return nil // the name service does not work
	}
	asked := false
	for rank := 0; rank < r.size && len(absent) < maxAbsent; rank++ {
		missing, err := r.missing(ctx, rank)
		switch {
		case err != nil:
			return absent
		case missing:
			absent = append(absent, rank)
		case rank < r.rank && !asked:
			asked = true
			if named := r.verdict(ctx); len(named) > 0 {
				return named
			}
		}
	}
	var words []string
	for _, rank := range absent {
		words = append(words, strconv.Itoa(rank))
	}
	if text := strings.Join(words, ","); !asked && text != "" && len(text) <= maxVerdict {
		_ = r.client.Publish(ctx, verdictName, text) // without it, the others call the roll themselves
	}
	return absent
}

func (r roll) missing(ctx context.Context, rank int) (bool, error) {
	_, err := r.client.Lookup(ctx, signatureName+strconv.Itoa(rank))
	if errors.Is(err, pmi.ErrRefused) {
		return true, nil
	}
	return false, err
}

// verdict returns the ranks that another has found absent, and that still are.
func (r roll) verdict(ctx context.Context) (absent []int) {
	text, err := r.client.Lookup(ctx, verdictName)
	for i := 1; i < verdictTurn && errors.Is(err, pmi.ErrRefused); i++ {
		sleep(ctx, verdictWait)
		text, err = r.client.Lookup(ctx, verdictName)
	}
	for word := range strings.SplitSeq(text, ",") {
		if rank, err := strconv.Atoi(word); err == nil && rank >= 0 && rank < r.size && len(absent) < maxAbsent {
			if missing, _ := r.missing(ctx, rank); missing {
				absent = append(absent, rank)
			}
		}
	}
	slices.Sort(absent)
	return slices.Compact(absent)
}
