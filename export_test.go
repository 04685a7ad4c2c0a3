package weft

// Refusals counts the connections that were turned away for a reason, and gives the
// latest one's error if the node remembers it.
func (n *Node) Refusals(reason string) (count int, latest error) {
	n.refusals.mu.Lock()
	defer n.refusals.mu.Unlock()
	for kind, c := range n.refusals.counts {
		if refusal(kind).String() == reason {
			count = int(c)
		}
	}
	for _, r := range n.refusals.recent {
		if r.reason.String() == reason {
			latest = r.err
		}
	}
	return count, latest
}

// Admitted is how many places of the backlog are taken.
func (l *Listener) Admitted() int {
	l.backlog.mu.Lock()
	defer l.backlog.mu.Unlock()
	return l.backlog.places
}

// Seize takes the endpoint's lock, as a call that is stuck in a driver would hold it.
func (ep *Endpoint) Seize() (release func()) {
	ep.member.Lock()
	return ep.member.Unlock
}
