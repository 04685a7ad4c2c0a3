package quantity

import (
	"strconv"
	"strings"
)

// Unit is a unit in which bandwidths are shown. They are kept in MiB/s.
type Unit struct {
	Name string
	MiBs float64 // One of it is this many MiB/s.
}

// The units that tables and pages have.
var (
	Mebibytes = Unit{"MiB/s", 1}
	Gigabits  = Unit{"Gb/s", 1e9 / 8 / (1 << 20)}
)

// Shown returns the unit that the flag --gbits selects.
func Shown(gbits bool) Unit {
	if gbits {
		return Gigabits
	}
	return Mebibytes
}

// Of converts a bandwidth from MiB/s to the unit.
func (u Unit) Of(mibs float64) float64 { return mibs / u.MiBs }

// Text returns a bandwidth in the unit, with its name, to at least four digits.
func (u Unit) Text(mibs float64) string {
	value, decimals := u.Of(mibs), 0
	for limit := 1000.0; value < limit && value > 0 && decimals < 9; limit /= 10 {
		decimals++
	}
	number := strconv.FormatFloat(value, 'f', decimals, 64)
	if decimals > 0 {
		number = strings.TrimSuffix(strings.TrimRight(number, "0"), ".")
	}
	return number + " " + u.Name
}

// Floor is a least bandwidth, with the unit that it was typed in. The zero value is none.
type Floor struct {
	MiBs float64
	Unit Unit
}

// ParseFloor is ParseBandwidth that keeps the unit.
func ParseFloor(text string) (Floor, error) {
	mibs, err := ParseBandwidth(text)
	if err != nil {
		return Floor{}, err
	}
	name := numberAndUnit.FindStringSubmatch(strings.TrimSpace(text))[2]
	if name == "" {
		return Floor{mibs, Mebibytes}, nil
	}
	one, err := ParseBandwidth("1 " + name)
	return Floor{mibs, Unit{name, one}}, err
}

func (f Floor) String() string { return f.Unit.Text(f.MiBs) }
