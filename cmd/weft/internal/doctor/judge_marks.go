package doctor

import (
	"fmt"
	"strings"

	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// judgeMarks shows the traffic class, the service level and the partition that a port's packets would have.
func (h *host) judgeMarks(name string, p port) Finding {
	c := check{"traffic-class", name}
	level, _ := h.field("WEFT_SERVICE_LEVEL")
	class, isSet := h.field("WEFT_TRAFFIC_CLASS")
	if p.ethernet() {
		source := "from WEFT_TRAFFIC_CLASS"
		switch {
		case isSet:
		case p.hasClass:
			class, source = int(p.class), "the port's own"
		default:
			class, source = verbs.DefaultTrafficClass, "the default"
		}
		return c.saw(OK, "%d (DSCP %d), %s; service level %d", class, class>>2, source, level)
	}
	seen := fmt.Sprintf("%d; service level %d", class, level)
	wanted, _ := h.field("WEFT_PARTITION_KEY")
	keys, err := verbs.UsableKeys(p.keys, uint16(wanted))
	switch {
	case len(p.keys) == 0:
		return c.saw(OK, "%s", seen)
	case err != nil:
		return c.saw(Warning, "%v, so it is passed over", err).
			cure("Have the subnet manager add the port to the partition, or correct WEFT_PARTITION_KEY.")
	case keys[0]&verbs.FullMember == 0:
		return c.saw(Warning, "%s; it is only a limited member of %#04x, and so cannot reach another such", seen, keys).
			cure("Have the subnet manager make the port a full member of a partition.")
	}
	return c.saw(OK, "%s; partition key %#04x", seen, keys[0])
}

// field returns the number in a variable. The check of the settings reports a bad one.
func (h *host) field(variable string) (n int, isSet bool) {
	n, err := verbs.ParseField(strings.TrimSpace(h.getenv(variable)))
	if err != nil {
		return 0, false
	}
	return n, true
}
