package gpu

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m, gputest.Install) }
