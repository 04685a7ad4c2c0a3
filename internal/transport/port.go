package transport

// Port is what the links of one node share on one transport. It says which of them have work, at a cost that
// does not grow with the number that have none. It is safe for concurrent use, with no lock of any link.
//
// A link with a port is armed in two steps. Link.Arm has the port report it. Arming the port then has
// the descriptor of one of its links, or that of a WakingPort, become readable when there is something to report.
type Port interface {
	// Ready appends the ids of some armed links that have had work since, and reports each of those
	// at least once in the end. It may also report a link that has none.
	Ready(ids []int) []int

	// Awake reports whether some part of the port is not armed, so that Ready must be called.
	Awake() bool

	// ArmAll arms the port, and reports whether it could. If not, Ready has something to report.
	ArmAll() bool

	// ArmQuiet arms the parts of the port that have reported nothing since the last call.
	ArmQuiet()
}

// WakingPort is a Port that may have a descriptor of its own.
type WakingPort interface {
	// Fd returns the descriptor, or -1. It does not change after a link has joined.
	Fd() int

	// Drain follows a report that Fd is readable, and makes it less so.
	Drain()
}

// PortLink is a Link that has a Port.
type PortLink interface {
	// Join returns the link's port, which reports the link by id from then on. It is called once, before any
	// Arm. The port calls woke, with no lock of its own, whenever a part of it stops being armed.
	Join(id int, woke func()) Port

	// Drain follows a report that Fd is readable, and makes it less so. It needs no lock. It reports false if the
	// descriptor will stay readable, because the link has work or a fault for Poll.
	Drain() (open bool)

	// Prefetch hints that the link is about to be polled, and to carry a reply.
	Prefetch()
}
