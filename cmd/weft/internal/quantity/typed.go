package quantity

import "strings"

// Typed is the unit in which a quantity was typed. The zero value stands for a bare number.
type Typed struct {
	Name string
	One  float64 // This is what the parser returns for one of the unit.
}

// ParseTyped reads text with one of this package's parsers, and also returns its unit.
func ParseTyped(text string, parse func(string) (float64, error)) (float64, Typed, error) {
	value, err := parse(text)
	if err != nil {
		return 0, Typed{}, err
	}
	name := numberAndUnit.FindStringSubmatch(strings.TrimSpace(text))[2]
	if name == "" {
		return value, Typed{}, nil
	}
	one, err := parse("1 " + name)
	return value, Typed{name, one}, err
}
