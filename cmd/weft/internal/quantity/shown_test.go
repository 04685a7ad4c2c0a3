package quantity

import "testing"

func TestFloorIsEchoedInTheUnitTyped(t *testing.T) {
	for typed, want := range map[string][2]string{
		"90Gbit/s": {"90 Gbit/s", "8.59 Gbit/s"}, "0.25 GB/s": {"0.25 GB/s", "1 GB/s"},
		"12000": {"12000 MiB/s", "1024 MiB/s"}, "400Gb/s": {"400 Gb/s", "8.59 Gb/s"},
	} {
		floor, err := ParseFloor(typed)
		if got := [2]string{floor.String(), floor.Unit.Text(1024)}; got != want || err != nil {
			t.Errorf("%s: got %q and %v, want %q", typed, got, err, want)
		}
	}
	if _, err := ParseFloor("100G"); err == nil {
		t.Error("a floor that could be bits or bytes was taken")
	}
	if got := Shown(true).Text(11920.929); got != "100 Gb/s" {
		t.Errorf("got %s", got)
	}
}
