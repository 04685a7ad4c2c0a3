package conformance

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m, rig.AddSimulator, gputest.Install) }
