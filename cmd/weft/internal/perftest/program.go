// Package perftest is the engine of the eight programs that stand in for perftest's. It
// drives verbs directly, and either end of a run can be perftest itself.
package perftest

// Verb is the operation that a program measures. The values are the negotiation's.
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

// Program is one of the eight.
type Program struct {
	Verb    Verb
	Latency bool
}

// Programs lists them.
func Programs() (all []Program) {
	for _, latency := range [...]bool{false, true} {
		for _, verb := range [...]Verb{Write, Read, Send, Atomic} {
			all = append(all, Program{verb, latency})
		}
	}
	return all
}

// Name returns the command's.
func (p Program) Name() string {
	if p.Latency {
		return "ib_" + p.Verb.String() + "_lat"
	}
	return "ib_" + p.Verb.String() + "_bw"
}

// Fetches reports whether an operation brings something back.
func (p Program) Fetches() bool { return p.Verb == Read || p.Verb == Atomic }
