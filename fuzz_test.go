package weft

import (
	"reflect"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// A variable's value is either refused by name, or gives settings that are in order.
func FuzzEnvironment(f *testing.F) {
	variables := []string{
		"WEFT_PEER_TIMEOUT", "WEFT_HANDSHAKE_TIMEOUT", "WEFT_CLOSE_TIMEOUT",
		"WEFT_MAX_UNMATCHED", "WEFT_MAX_UNMATCHED_BYTES", "WEFT_RAILS",
		"WEFT_RAIL_TIMEOUT", "WEFT_RELAXED_ORDERING", "WEFT_DEVICE_ATOMICS", "WEFT_STAGE_GPU", "WEFT_DEVICES",
		"WEFT_STRIPES", "WEFT_TRAFFIC_CLASS", "WEFT_SERVICE_LEVEL", "WEFT_PARTITION_KEY",
	}
	for i := range variables {
		for _, value := range []string{"1m30s", "2", "1.5M", " On", "mlx5_0:1, b", "\x1b[2J"} {
			f.Add(uint8(i), value)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, value string) {
		variable := variables[int(which)%len(variables)]
		// No variable holds a NUL, and package time quotes a DEL as it is.
		t.Setenv(variable, strings.NewReplacer("\x00", "", "\x7f", "").Replace(value))
		c, err := Config{}.resolve()
		testtext.Printable(t, err)
		if err != nil {
			if !strings.Contains(err.Error(), variable) {
				t.Fatalf("%q does not name %s", err, variable)
			}
			return
		}
		again, err := c.resolve()
		outOfRange := c.MaxUnmatched < 1 || c.MaxUnmatchedBytes < 1 || c.CloseTimeout <= 0
		if err != nil || !reflect.DeepEqual(again, c) || outOfRange {
			t.Fatalf("%s=%q gives %+v, and that %+v, %v", variable, value, c, again, err)
		}
	})
}
