package verbs

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

func TestUnansweredPacketNamesTheMTUOnlyAfterTheTestPacket(t *testing.T) {
	for completed, named := range []bool{false, true} {
		r := qpRail{completed: uint64(completed)}
		err := r.failure(ibverbs.Unanswered)
		if strings.Contains(err.Error(), "MTU") != named {
			t.Errorf("after %d completions: %v", completed, err)
		}
	}
}
