package weft_test

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/rig"
)

// The tests in this folder are the examples, and those that need export_test.go. The other suites are under test/.

func TestMain(m *testing.M) { rig.Main(m) }
