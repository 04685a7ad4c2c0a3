// Package perftest implements the eight ib_ programs, which replace those of perftest. It drives verbs
// directly, and speaks perftest's protocol, so either end of a run can be perftest itself.
//
// Run, in session.go, takes one end through these stages:
//
//  1. Open the device's port (port.go) and the control connection (control.go). That is a TCP
//     socket (socket.go, accept.go), or with -R an RC connection (cm.go, cm_channel.go).
//  2. Exchange versions and sizes (handshake.go), and compare the settings (negotiation.go).
//  3. Register the memory (memory.go), and create and connect the queue pairs, or QPs
//     (connect.go, qp_info.go).
//  4. Measure each size (measure.go) with the loop of bandwidth.go or latency.go. Both post work
//     requests and poll completions through qp_group.go, and keep time through monitor.go.
//  5. Print the results (banner.go, text.go), and write the result files (files.go).
package perftest

// Verb is the operation that a program measures. The values are those that perftest sends in its negotiation.
type Verb uint32

// The verbs.
const (
	Send   Verb = 0
	Write  Verb = 2
	Read   Verb = 4
	Atomic Verb = 5

	sendImmediate, writeImmediate Verb = 1, 3
)

func (v Verb) String() string {
	switch v {
	case Send:
		return "send"
	case sendImmediate:
		return "send with an immediate"
	case Write:
		return "write"
	case writeImmediate:
		return "write with an immediate"
	case Read:
		return "read"
	case Atomic:
		return "atomic"
	}
	return "an unknown verb"
}

// Program identifies one of the eight programs, such as ib_write_bw.
type Program struct {
	Verb    Verb
	Latency bool
}

// Programs lists all eight programs.
func Programs() (all []Program) {
	for _, latency := range [...]bool{false, true} {
		for _, verb := range [...]Verb{Write, Read, Send, Atomic} {
			all = append(all, Program{verb, latency})
		}
	}
	return all
}

// Name returns the name of the program's command.
func (p Program) Name() string {
	if p.Latency {
		return "ib_" + p.Verb.String() + "_lat"
	}
	return "ib_" + p.Verb.String() + "_bw"
}

// Fetches reports whether an operation brings data back from the peer, as a read or an atomic does.
func (p Program) Fetches() bool { return p.Verb == Read || p.Verb == Atomic }
