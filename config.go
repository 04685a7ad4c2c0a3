package weft

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/bulk/stripe"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// Config sets up a Node. A field that is zero takes its value from the
// environment variable named with it, and failing that its default.
type Config struct {
	// Transports lists the transports that may carry data, in any order: "shm",
	// "tcp", "verbs", "ofi". WEFT_TRANSPORTS, separated by commas; default all.
	Transports []string

	// Secret admits only the peers that have the same one. It never crosses the wire.
	// Use 32 random characters or more; one of under 16 is refused. WEFT_SECRET, or
	// the file that WEFT_SECRET_FILE names, without the white space around it; default none.
	Secret Secret

	// TLS admits only the peers whose certificates it verifies, whichever side dials.
	// It needs a certificate, and RootCAs or ClientCAs, each of which stands in for the
	// other; or else InsecureSkipVerify and a function of its own that verifies.
	// ServerName defaults to the dialled host. Weft uses a copy, held to TLS 1.3 or later,
	// without resumption, and with its own ClientAuth. With a Secret too, a peer needs both.
	// WEFT_TLS_CERT, WEFT_TLS_KEY and WEFT_TLS_CA, which name PEM files, and
	// WEFT_TLS_SERVER_NAME; default none.
	TLS *tls.Config

	// Encrypt keeps data from crossing a network in the clear, whatever the peer's setting.
	// TCP is then encrypted, verbs and ofi are passed over, and shared memory, which stays
	// with one user on one host, is used as it is. It needs Secret or TLS, which by themselves
	// encrypt TCP and leave RDMA in the clear. WEFT_ENCRYPT, 0 or 1; default 0.
	Encrypt bool

	// Cleartext has Secret and TLS protect only the handshake, if the peer sets it too. Data over
	// TCP is then faster, and whoever is on its way can read and alter it. Encrypt overrides it.
	// WEFT_CLEARTEXT, 0 or 1; default 0.
	Cleartext bool

	// Insecure lets a node with neither Secret nor TLS admit other users, and listen beyond
	// loopback, so that anyone who can reach the port can become a peer. It changes nothing
	// for a node that has either, or for a Dial. WEFT_INSECURE, 0 or 1; default 0.
	Insecure bool

	// PeerTimeout is how long a peer's host may be silent before the peer is
	// certain to be lost. WEFT_PEER_TIMEOUT; default 10s, at least 5s.
	PeerTimeout time.Duration

	// HandshakeTimeout bounds a Dial, and the handshake of each connection to
	// a Listener. WEFT_HANDSHAKE_TIMEOUT; default 10s.
	HandshakeTimeout time.Duration

	// CloseTimeout is how long Close tries to hand over what was sent.
	// WEFT_CLOSE_TIMEOUT; default 10s.
	CloseTimeout time.Duration

	// MaxUnmatched is how many messages each peer may send ahead of their
	// receives before its sends wait. WEFT_MAX_UNMATCHED; default 131072.
	MaxUnmatched int

	// MaxUnmatchedBytes is how much of those messages this side stores for
	// each peer. Beyond it, the bytes stay with the sender until a receive
	// matches or there is room. WEFT_MAX_UNMATCHED_BYTES; default 8 MiB.
	MaxUnmatchedBytes int

	// Stripes is how many further TCP connections carry an endpoint's large transfers, each
	// on any core. With 1 they share the endpoint's own connection. If both sides set it, the
	// lower counts. WEFT_STRIPES, at most 16; default 4, but 1 between processes of one host.
	Stripes int

	// Devices limits verbs and libfabric to these, each as "DEVICE", "DEVICE:PORT" or
	// "DEVICE:PORT:GID_INDEX". If Transports permits either, Open fails with errors.ErrUnsupported
	// on a host that has none of them, unless one entry is "none". WEFT_DEVICES, separated by
	// commas; default all.
	Devices []string

	// Rails is the most devices that an endpoint over RDMA uses at once. It takes the fastest,
	// and of those the nearest to the process's GPU or NUMA node. WEFT_RAILS; default 2.
	Rails int

	// RailTimeout is about how long a packet may be overdue before the endpoint
	// gives its RDMA device up. WEFT_RAIL_TIMEOUT; default 2s.
	RailTimeout time.Duration

	// TrafficClass is that of the packets that this node sends over verbs, such as new(41). On RoCE v2
	// it is the DSCP times 4, plus the ECN bits. WEFT_TRAFFIC_CLASS, 0 to 255; default on RoCE v2 the
	// class that is set for the port, or else 106, which is DSCP 26; elsewhere 0.
	TrafficClass *int

	// ServiceLevel is that of the packets that this node sends over verbs. On RoCE it is the
	// priority in a VLAN's tag. WEFT_SERVICE_LEVEL, 0 to 15; default 0.
	ServiceLevel *int

	// PartitionKey limits verbs to one InfiniBand partition. Its top bit, the membership, is ignored,
	// and RoCE ignores all of it. WEFT_PARTITION_KEY, such as 0x8001; default the first partition
	// that the two ports share, with those of full membership ahead of the others.
	PartitionKey int

	// RelaxedOrdering lets a verbs device write a program's memory in any order, which some
	// hosts need for full speed. Weft's promises of order hold either way. With "auto" it is
	// used where the device has it, and with "on" one whose driver refuses is passed over.
	// WEFT_RELAXED_ORDERING, "auto", "on" or "off"; default "auto".
	RelaxedOrdering string

	// DeviceAtomics lets a verbs device add to and compare-and-swap the 8-byte words of this
	// node's regions, even if it does not do so atomically with the processor. Such a word
	// must then have no other operation, signal, path or device at work on it meanwhile.
	// WEFT_DEVICE_ATOMICS, 0 or 1; default 0.
	DeviceAtomics bool

	// StageGPU has all GPU memory pass through the host. Otherwise a peer on the
	// same host and of the same user is given the whole allocation that a large
	// buffer lies in. WEFT_STAGE_GPU, 0 or 1; default 0.
	StageGPU bool

	// Watchdog has the node log each operation that has been pending for this long, with
	// what it waits for, and again whenever its age doubles. WEFT_WATCHDOG; default never,
	// at least 100ms.
	Watchdog time.Duration

	// Logger takes lost peers, fallbacks to slower paths, refused callers, the watchdog's warnings,
	// and the panics and errors of handlers that nobody else learns of. It may call anything
	// of its node's but Close and Shutdown. Default slog.Default().
	Logger *slog.Logger
}

const (
	defaultTimeout = 10 * time.Second
	maxTimeout     = 24 * time.Hour
)

// resolve fills what is unset and checks the result.
func (c Config) resolve() (Config, error) {
	count := func(s string) (int, error) {
		n, err := strconv.Atoi(s)
		if err != nil {
			return 0, fmt.Errorf("%q is not a whole number", s)
		}
		return n, nil
	}
	duration := func(v *time.Duration, field, variable string, fallback, least, most time.Duration) error {
		return setting(v, field, variable, time.ParseDuration, fallback, least, most)
	}
	orderings := []string{string(verbs.Automatic), string(verbs.Relaxed), string(verbs.Strict)}
	err := cmp.Or(
		duration(&c.PeerTimeout, "PeerTimeout", "WEFT_PEER_TIMEOUT", defaultTimeout, handshake.MinPeerTimeout, maxTimeout),
		duration(&c.HandshakeTimeout, "HandshakeTimeout", "WEFT_HANDSHAKE_TIMEOUT",
			defaultTimeout, time.Millisecond, maxTimeout),
		duration(&c.CloseTimeout, "CloseTimeout", "WEFT_CLOSE_TIMEOUT", defaultTimeout, time.Millisecond, maxTimeout),
		setting(&c.MaxUnmatched, "MaxUnmatched", "WEFT_MAX_UNMATCHED", count, 1<<17, 1, 1<<24),
		setting(&c.MaxUnmatchedBytes, "MaxUnmatchedBytes", "WEFT_MAX_UNMATCHED_BYTES", units.ParseSize, 8<<20, 1, 1<<36),
		setting(&c.Stripes, "Stripes", "WEFT_STRIPES", count, 0, 1, stripe.MaxStripes),
		setting(&c.Rails, "Rails", "WEFT_RAILS", count, 2, 1, packet.MaxRails),
		duration(&c.RailTimeout, "RailTimeout", "WEFT_RAIL_TIMEOUT", 2*time.Second, time.Millisecond, time.Hour),
		duration(&c.Watchdog, "Watchdog", "WEFT_WATCHDOG", 0, 100*time.Millisecond, maxTimeout),
		optional(&c.TrafficClass, "TrafficClass", "WEFT_TRAFFIC_CLASS", 255),
		optional(&c.ServiceLevel, "ServiceLevel", "WEFT_SERVICE_LEVEL", 15),
		c.resolvePartitionKey(),
		choice(&c.RelaxedOrdering, "RelaxedOrdering", "WEFT_RELAXED_ORDERING", orderings...),
		option(&c.DeviceAtomics, "WEFT_DEVICE_ATOMICS"),
		option(&c.StageGPU, "WEFT_STAGE_GPU"),
		option(&c.Encrypt, "WEFT_ENCRYPT"),
		option(&c.Cleartext, "WEFT_CLEARTEXT"),
		option(&c.Insecure, "WEFT_INSECURE"),
		c.resolveCredentials(),
	)
	source := "Config.Devices"
	if len(c.Devices) == 0 {
		source = "WEFT_DEVICES"
		c.Devices = splitList(os.Getenv(source))
	}
	for _, name := range c.Devices {
		if _, bad := verbs.ParseDevice(name); bad != nil {
			err = cmp.Or(err, fmt.Errorf("%s: %w", source, bad))
		}
	}
	return c, err
}

func (c *Config) resolvePartitionKey() error {
	source, text := "Config.PartitionKey", fmt.Sprintf("%#x", c.PartitionKey)
	if c.PartitionKey == 0 {
		source = "WEFT_PARTITION_KEY"
		text = strings.TrimSpace(os.Getenv(source))
	}
	if text == "" {
		return nil
	}
	const membership = 0x8000
	key, err := verbs.ParseField(text)
	if err != nil || key&^membership == 0 {
		return fmt.Errorf("%s is %q, and must be from 0x0001 to 0x7fff, or that plus 0x8000", source, text)
	}
	c.PartitionKey = key
	return nil
}

// optional fills a nil v from the environment, and checks that it is from 0 to most. It leaves v with a copy of
// the number, which the caller cannot change.
func optional(v **int, field, variable string, most int) error {
	source, text := variable, strings.TrimSpace(os.Getenv(variable))
	if *v != nil {
		source, text = "Config."+field, strconv.Itoa(**v)
	}
	if text == "" {
		return nil
	}
	n, err := verbs.ParseField(text)
	if err != nil || n > most {
		return fmt.Errorf("%s is %q, and must be from 0 to %d", source, text, most)
	}
	*v = &n
	return nil
}

func splitList(s string) []string {
	return strings.FieldsFunc(s, func(r rune) bool { return r == ',' || r == ' ' })
}

func option(v *bool, variable string) (err error) {
	if text := strings.TrimSpace(os.Getenv(variable)); !*v && text != "" {
		*v, err = strconv.ParseBool(text)
		if err != nil {
			return fmt.Errorf("%s is %q, and must be 0 or 1", variable, text)
		}
	}
	return nil
}

// choice fills an empty v from the environment, and checks that it is one of values. The first is the default.
func choice(v *string, field, variable string, values ...string) error {
	source := "Config." + field
	if *v == "" {
		source, *v = variable, cmp.Or(strings.ToLower(strings.TrimSpace(os.Getenv(variable))), values[0])
	}
	if !slices.Contains(values, *v) {
		return fmt.Errorf("%s is %q, and must be one of %s", source, *v, strings.Join(values, ", "))
	}
	return nil
}

// setting fills a zero v from the environment or with fallback, and checks its range.
func setting[T int | time.Duration](
	v *T, field, variable string, parse func(string) (T, error), fallback, least, most T,
) error {
	source := "Config." + field
	if *v == 0 {
		text := strings.TrimSpace(os.Getenv(variable))
		if text == "" {
			*v = fallback
			return nil
		}
		var err error
		*v, err = parse(text)
		if err != nil {
			return fmt.Errorf("%s: %w", variable, err)
		}
		source = variable
	}
	if *v != fallback && (*v < least || *v > most) {
		return fmt.Errorf("%s is %v, and must be from %v to %v", source, *v, least, most)
	}
	return nil
}
