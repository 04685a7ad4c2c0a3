package ucxenv

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// maxNames is the most names in a list, after its ranges have been expanded.
const maxNames = 1024

// list is one of UCX's lists of names: "all", those that are allowed, or after a ^ those that are not.
type list struct {
	setting string // This is NAME="VALUE", or empty if the list allows all.
	names   []string
	negated bool
}

// all is the list of a variable that is not set.
var all = list{negated: true}

// parseList reads a variable's value. As in UCX, case and blanks count.
func parseList(name, value string) (list, error) {
	text, negated := strings.CutPrefix(value, "^")
	l := list{setting: fmt.Sprintf("%s=%q", name, value), negated: negated}
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		var err error
		if l.names, err = appendRange(l.names, entry); err != nil {
			return list{}, fmt.Errorf("%s: %w", l.setting, err)
		}
	}
	switch {
	case len(l.names) == 0 || l.names[0] != "all":
		return l, nil
	case len(l.names) > 1:
		return list{}, fmt.Errorf(`%s: "all" must stand alone`, l.setting)
	}
	return all, nil
}

var numberRange = regexp.MustCompile(`^(.*?)\[(\d{1,9})-(\d{1,9})\](.*)$`)

// appendRange appends the names that an entry such as mlx5_[0-3]:1 stands for, or else the entry itself.
func appendRange(names []string, entry string) ([]string, error) {
	m := numberRange.FindStringSubmatch(entry)
	if m == nil {
		return append(names, entry), nil
	}
	first, _ := strconv.Atoi(m[2]) // The pattern admits only numbers that fit.
	last, _ := strconv.Atoi(m[3])
	if first > last {
		return nil, errors.New("a range begins above its end")
	}
	if len(names)+last-first >= maxNames {
		return nil, fmt.Errorf("it has more than %d names", maxNames)
	}
	for n := first; n <= last; n++ {
		names = append(names, m[1]+strconv.Itoa(n)+m[4])
	}
	return names, nil
}

func (l list) limits() bool { return l.setting != "" }

// allows reports whether the list allows a thing that has all these names.
func (l list) allows(names ...string) bool {
	return l.negated != slices.ContainsFunc(names, func(name string) bool { return slices.Contains(l.names, name) })
}

// matches is allows for a list of shell patterns.
func (l list) matches(name string) bool {
	return l.negated != slices.ContainsFunc(l.names, func(pattern string) bool {
		found, _ := path.Match(pattern, name) // A bad pattern matches nothing.
		return found
	})
}

// missing returns the names that the list asks for and that are not among those available.
func (l list) missing(available []string) []string {
	if l.negated {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(l.names), func(name string) bool { return slices.Contains(available, name) })
}
