package headroom_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

func TestRefusalsMatchErrLimitAndNameTheLimit(t *testing.T) {
	_, tooLarge := headroom.MapPrivate(1 << 47)
	refusals := map[string]error{"RLIMIT_NOFILE": headroom.Descriptors(math.MaxInt), "address space": tooLarge}
	for limit, err := range refusals {
		if !errors.Is(err, weft.ErrLimit) || !headroom.IsShortage(err) || !strings.Contains(err.Error(), limit) {
			t.Errorf("got %v, want ErrLimit for %s", err, limit)
		}
	}
	if err := headroom.Descriptors(1); err != nil {
		t.Error(err)
	}
	memory, err := headroom.MapPrivate(1 << 20)
	if err != nil {
		t.Fatal(err)
	}
	headroom.Unmap(memory)
}
