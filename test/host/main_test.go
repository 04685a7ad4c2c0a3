package host

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
