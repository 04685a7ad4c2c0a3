// Package env knows the names of Weft's environment variables, and finds those that
// are mistyped. It never looks at a value, since one may be a secret.
package env

import (
	"slices"
	"strconv"
	"strings"
)

const prefix = "WEFT_"

// Names lists the variables that Weft reads. If two are equally near to a mistyped name, the earlier is
// suggested.
func Names() []string {
	return []string{
		"WEFT_TRANSPORTS",
		"WEFT_PEER_TIMEOUT",
		"WEFT_HANDSHAKE_TIMEOUT",
		"WEFT_CLOSE_TIMEOUT",
		"WEFT_MAX_UNMATCHED",
		"WEFT_MAX_UNMATCHED_BYTES",
		"WEFT_STRIPES",
		"WEFT_DEVICES",
		"WEFT_RAILS",
		"WEFT_RAIL_TIMEOUT",
		"WEFT_TRAFFIC_CLASS",
		"WEFT_SERVICE_LEVEL",
		"WEFT_PARTITION_KEY",
		"WEFT_RELAXED_ORDERING",
		"WEFT_DEVICE_ATOMICS",
		"WEFT_STAGE_GPU",
		"WEFT_SECRET",
		"WEFT_SECRET_FILE",
		"WEFT_TLS_CERT",
		"WEFT_TLS_KEY",
		"WEFT_TLS_CA",
		"WEFT_TLS_SERVER_NAME",
		"WEFT_ENCRYPT",
		"WEFT_CLEARTEXT",
		"WEFT_INSECURE",
		"WEFT_WATCHDOG",
		"WEFT_RENDEZVOUS",
		"WEFT_SIZE",
		"WEFT_RANK",
		"WEFT_INTERFACE",
		"WEFT_JOIN_TIMEOUT",
		"WEFT_LIBCUDA",
		"WEFT_LIBIBVERBS",
		"WEFT_LIBEFA",
		"WEFT_LIBMLX5",
		"WEFT_LIBFABRIC",
		"WEFT_LIBPMIX",
	}
}

// Limits on what Unknown returns.
const (
	maxTypos = 32
	maxName  = 64 // Longer names are cut to this many bytes.
)

// Typo is a variable that looks like Weft's and is not.
type Typo struct {
	Name    string // This is the name as it is set, with escapes for what is not printable ASCII.
	Nearest string // This is the most similar of Names.
}

// String describes the typo in one printable line.
func (t Typo) String() string {
	return t.Name + " is not a setting, and is ignored; the nearest is " + t.Nearest
}

// Unknown returns, in order of name, the variables of an environment such as os.Environ's
// that begin with WEFT_, in any case, and that nothing reads. It passes over those of
// Weft's own tests and benchmarks, and those that Kubernetes sets for a Service.
func Unknown(environ []string) []Typo {
	var names []string
	for _, entry := range environ {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(strings.ToUpper(name), prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	var typos []Typo
	for _, name := range slices.Compact(slices.Clone(names)) {
		if len(typos) < maxTypos && !known(name) && !ofService(name, names) {
			name = name[:min(len(name), maxName)]
			quoted := strconv.QuoteToASCII(name)
			typos = append(typos, Typo{quoted[1 : len(quoted)-1], nearest(strings.ToUpper(name))})
		}
	}
	return typos
}

func known(name string) bool {
	return slices.Contains(Names(), name) ||
		strings.HasPrefix(name, prefix+"TEST_") || strings.HasPrefix(name, prefix+"BENCH_")
}

// ofService reports whether Kubernetes has set name for a Service such as "weft" or "weft-server". For each
// Service, every pod gets NAME_SERVICE_HOST, NAME_PORT and more.
func ofService(name string, all []string) bool {
	return slices.ContainsFunc(all, func(other string) bool {
		service, ok := strings.CutSuffix(other, "_SERVICE_HOST")
		return ok && (strings.HasPrefix(name, service+"_SERVICE_") || strings.HasPrefix(name, service+"_PORT"))
	})
}
