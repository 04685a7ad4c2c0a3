package weft

import (
	"maps"
	"slices"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/transport"
)

// Stats counts what an endpoint has done.
type Stats struct {
	// Eager and Rendezvous count the messages sent by each protocol.
	Eager      uint64
	Rendezvous uint64

	// Throttled messages were small enough to be eager, but were announced first
	// because the peer held its Config.MaxUnmatchedBytes already.
	Throttled uint64

	// Active counts the active messages and replies sent, which the fields above do not.
	Active uint64

	// Served counts the one-sided operations that the peer's node carried out,
	// and not a mapping or a device. See Remote.Mapped and Remote.Native.
	Served uint64

	// Received counts the messages that have come, tagged and active.
	Received uint64

	// BytesSent and BytesReceived count the program's data, in operations of every kind. They
	// leave out atomic operations, the put of a single word through a mapping, and whatever a
	// peer does to a region through its own mapping or device.
	BytesSent, BytesReceived uint64

	Failed  Failures
	GPU     GPUStats
	RDMA    RDMAStats
	Stripes StripeStats
}

// StripeStats counts the large transfers of an endpoint that has stripes. See Config.Stripes.
type StripeStats struct {
	// Transfers counts the messages, puts and gets that went over the stripes, at both ends.
	Transfers uint64

	// Fallbacks counts the times that one was large enough and took the endpoint's own connection.
	// Reason says why for the latest. At least one end's Stats count each; for a message, the receiver's do.
	Fallbacks uint64
	Reason    string
}

// Failures counts operations that were begun on a node and failed, by their errors. It leaves
// out those that the program cancelled or closed, those through a mapping, and the deadlines
// of a stream's reads.
type Failures struct {
	PeerLost, Deadline, Truncated, Interrupted uint64

	// Refused ones failed with ErrKeyRefused, ErrNoHandler or ErrShutdown.
	Refused uint64
}

// RDMAStats counts what an endpoint over verbs or libfabric has left to its devices.
type RDMAStats struct {
	// ZeroCopy messages went straight from the sender's buffer to the receiver's. They
	// count at both ends.
	ZeroCopy uint64

	// Native one-sided operations were carried out by the two sides' devices.
	Native uint64

	// Copies counts the times that a transfer could have been either and was not. Copied says
	// why for the latest. For a message, the peer's Stats may have the reason instead.
	Copies uint64
	Copied string

	// RailsLost counts the devices that have failed while in use.
	RailsLost uint64
}

// GPUStats counts an endpoint's transfers to and from this side's GPU memory, by
// the way that they went.
type GPUStats struct {
	// Small transfers, of up to 64 KiB, pass through host memory in one step.
	Small uint64

	// Staged ones pass through it in a pipeline.
	Staged uint64

	// Direct ones are one copy from the memory of one process to the other's. If a GPU
	// makes it, they count at both ends, also where that is pinned memory or a bounce
	// buffer on the sender's GPU. Over RDMA the network's devices make it, which is GPUDirect.
	Direct uint64

	// NotDirect says why the latest transfer that this side knows the reason for
	// was staged. For one that it receives, the peer's Stats may have it instead.
	NotDirect string
}

// Queues says how much is waiting.
type Queues struct {
	// Receives have been posted and are not complete.
	Receives int `json:"receives"`

	// Sends are messages, one-sided operations and writes to the stream that are not complete.
	Sends int `json:"sends"`

	// Unmatched messages have come before their receives, or are claimed. UnmatchedBytes of them are stored here.
	Unmatched      int `json:"unmatched"`
	UnmatchedBytes int `json:"unmatched_bytes"`

	// Unread bytes have come on the stream.
	Unread int `json:"unread"`
}

// PathStats sums up a node's endpoints on one transport, those that have closed included.
type PathStats struct {
	Transport string

	// Endpoints are open now. Opened counts all that there have been, and Lost those whose
	// peers were lost. Demoted ones could not use a better transport that this side has.
	Endpoints             int
	Opened, Lost, Demoted uint64

	// Stats has no reasons.
	Stats  Stats
	Queues Queues
}

// NodeStats counts what a node has done since it was opened.
type NodeStats struct {
	// Paths has each transport that the node can use, best first.
	Paths []PathStats

	// AnyPeerReceives wait for a message from any peer, and so are on no path.
	AnyPeerReceives int

	// AnyPeerFailed counts the receives, probes and waits that named no peer, and failed before they met one.
	AnyPeerFailed Failures

	// Refused counts the connections that its listeners have turned away, by reason:
	// "credentials", "protocol", "timeout", "crowded", "backlog", "no path" or "resources".
	Refused map[string]uint64

	// Handlers has each id that has had a handler, in rising order.
	Handlers []HandlerStats
}

// Stats says what the endpoint has carried, and by which protocols.
func (ep *Endpoint) Stats() Stats {
	ep.member.Lock()
	defer ep.member.Unlock()
	return ep.stats()
}

func (ep *Endpoint) stats() Stats {
	c := &ep.conn.Counts
	s := Stats{
		Eager: c.Eager, Rendezvous: c.Rendezvous, Throttled: c.Throttled,
		Active: c.Active, Served: c.Served, Received: c.Received,
		BytesSent: c.BytesSent + ep.conn.Mapped.Put.Load(), BytesReceived: c.BytesReceived + ep.conn.Mapped.Got.Load(),
		Failed: Failures(ep.conn.Failures()), GPU: GPUStats(c.GPU),
	}
	if m := c.Mover; ep.path.Stripes > 0 {
		s.Stripes = StripeStats{Transfers: m.Transfers, Fallbacks: m.Fallbacks, Reason: m.WhyFallback}
	} else {
		s.RDMA = RDMAStats{ZeroCopy: m.Transfers, Native: m.Native, Copies: m.Fallbacks, Copied: m.WhyFallback}
	}
	if link, ok := ep.conn.Link.(transport.MultiRail); ok {
		s.RDMA.RailsLost = uint64(link.Failures())
	}
	return s
}

// Stats sums up the node's endpoints. Its counts never fall, and it works after Close too.
func (n *Node) Stats() NodeStats {
	s := NodeStats{Refused: n.refusals.totals(), Handlers: n.handlerStats()}
	receives, failed := n.engine.AnyPeerCounts()
	s.AnyPeerReceives, s.AnyPeerFailed = receives, Failures(failed)
	n.mu.Lock()
	s.Paths = slices.Clone(n.closedTotals)
	endpoints := slices.Collect(maps.Keys(n.endpoints))
	n.mu.Unlock()
	for _, ep := range endpoints {
		ep.member.Lock()
		p := &s.Paths[ep.totals]
		p.add(ep)
		if ep.final == nil {
			p.Endpoints++
			p.Queues.add(Queues(ep.conn.Depths()))
		}
		ep.member.Unlock()
	}
	return s
}

// totalsFor returns the index of a transport in n.closedTotals, which it adds if need be.
func (n *Node) totalsFor(transport string) int {
	i := slices.IndexFunc(n.closedTotals, func(p PathStats) bool { return p.Transport == transport })
	if i < 0 {
		i, n.closedTotals = len(n.closedTotals), append(n.closedTotals, PathStats{Transport: transport})
	}
	return i
}

// forget takes an endpoint that has ended out of the node, and keeps its counts. The caller holds its lock.
func (n *Node) forget(ep *Endpoint) {
	if ep.final == nil {
		ep.final, ep.spare = new(ep.stats()), container.FreeList[proto.Op]{}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.closedTotals[ep.totals].add(ep)
		delete(n.endpoints, ep)
	}
}

func (p *PathStats) add(ep *Endpoint) {
	p.Opened++
	if ep.conn.Lost() != nil {
		p.Lost++
	}
	if slices.ContainsFunc(ep.path.PassedOver, func(t Transport) bool { return ep.node.uses(t.Name) }) {
		p.Demoted++
	}
	if ep.final != nil {
		p.Stats.add(*ep.final)
	} else {
		p.Stats.add(ep.stats())
	}
}

func (s *Stats) add(t Stats) {
	theirs := t.counts()
	for i, count := range s.counts() {
		*count += *theirs[i]
	}
}

func (s *Stats) counts() [22]*uint64 {
	return [...]*uint64{
		&s.Eager, &s.Rendezvous, &s.Throttled, &s.Active, &s.Served, &s.Received, &s.BytesSent, &s.BytesReceived,
		&s.Failed.PeerLost, &s.Failed.Deadline, &s.Failed.Truncated, &s.Failed.Interrupted, &s.Failed.Refused,
		&s.GPU.Small, &s.GPU.Staged, &s.GPU.Direct, &s.RDMA.ZeroCopy, &s.RDMA.Native, &s.RDMA.Copies, &s.RDMA.RailsLost,
		&s.Stripes.Transfers, &s.Stripes.Fallbacks,
	}
}

func (q *Queues) add(r Queues) {
	q.Receives += r.Receives
	q.Sends += r.Sends
	q.Unmatched += r.Unmatched
	q.UnmatchedBytes += r.UnmatchedBytes
	q.Unread += r.Unread
}
