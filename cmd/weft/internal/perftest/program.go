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
