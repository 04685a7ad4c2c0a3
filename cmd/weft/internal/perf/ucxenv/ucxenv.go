// Package ucxenv turns the UCX_ variables that choose a path into Weft's settings, for the name ucx_perftest.
//
// list.go reads UCX's lists of names, host.go finds what they can name, paths.go chooses among that, and
// values.go has the variables that hold one value.
package ucxenv

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Settings is what the UCX_ variables ask for.
type Settings struct {
	Variables map[string]string // These are the WEFT_ variables to set.
	Limits    session.Limits    // This has the rest, for which Weft has no variable.
	Notes     []string          // These name each variable that is ignored, and each choice that is not available.
}

// String lists the variables as a shell would set them.
func (s Settings) String() string {
	var assignments []string
	for _, name := range slices.Sorted(maps.Keys(s.Variables)) {
		assignments = append(assignments, name+"="+s.Variables[name])
	}
	return strings.Join(assignments, " ")
}

const prefix = "UCX_"

// AnySet reports whether an environment, such as os.Environ's, has a UCX_ variable.
func AnySet(environ []string) bool {
	return slices.ContainsFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, prefix) })
}

// Translate reads an environment. With loopback, one process is both sides. It fails where UCX would: if a value
// is bad, or leaves no transport. The notes are valid even then.
func Translate(environ []string, host Host, loopback bool) (Settings, error) {
	t := translator{Settings: Settings{Variables: map[string]string{}}, unread: map[string]string{}}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		t.unread[name] = value
	}
	chosen, err := t.choosePaths(host, loopback)
	if err == nil {
		err = t.translateValues(chosen)
	}
	if err != nil {
		return Settings{Notes: t.Notes}, err
	}
	for _, name := range slices.Sorted(maps.Keys(t.unread)) {
		if strings.HasPrefix(name, prefix) {
			t.note("%s is ignored: this program is Weft, which does not read it.", name)
		}
	}
	return t.Settings, nil
}

// translator builds Settings from an environment.
type translator struct {
	Settings
	unread map[string]string // This is the environment, without the UCX_ variables that have been dealt with.
}

func (t *translator) note(format string, args ...any) {
	t.Notes = append(t.Notes, results.Printable(fmt.Sprintf(format, args...)))
}

// take returns a UCX_ variable. If the user has also set own, which is Weft's variable for the same thing, that
// has its way, and the UCX_ variable counts as not set.
func (t *translator) take(name, own string) (value string, isSet bool) {
	value, isSet = t.unread[name]
	delete(t.unread, name)
	if isSet && t.userSets(own) {
		t.note("%s is ignored, since %s is set.", name, own)
		return "", false
	}
	return value, isSet
}

func (t *translator) userSets(own string) bool { return strings.TrimSpace(t.unread[own]) != "" }
