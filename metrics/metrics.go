// Package metrics exports a node's counts to Prometheus:
//
//	prometheus.MustRegister(metrics.NewCollector(node))
//
// For several nodes in one registry, give each a label with prometheus.WrapRegistererWith.
// Only a program that imports this package links Prometheus.
package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weftcomm/weft"
)

// anyPath is the path label of receives that accept a message from any peer.
const anyPath = "any"

// family is one metric.
type family struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

type collector struct {
	node *weft.Node
	all  []family

	endpoints, opened, lost, bytes, messages, served, depth, stored, fallbacks, failures, refused family

	handlerQueue, handlerRunning, handlerErrors, handlerLatency family
}

// NewCollector returns a collector that reads Node.Stats at each scrape, and costs nothing between scrapes.
func NewCollector(node *weft.Node) prometheus.Collector {
	c := &collector{node: node}
	define := func(name, help string, labels ...string) family {
		f := family{prometheus.NewDesc("weft_"+name, help, labels, nil), prometheus.GaugeValue}
		if strings.HasSuffix(name, "_total") {
			f.kind = prometheus.CounterValue
		}
		c.all = append(c.all, f)
		return f
	}
	c.endpoints = define("endpoints", "Endpoints that are open.", "path")
	c.opened = define("endpoints_opened_total", "Endpoints that have been dialled or admitted.", "path")
	c.lost = define("peers_lost_total",
		"Endpoints whose peers died, aborted, went silent or broke the protocol.", "path")
	c.bytes = define("bytes_total", "The program's data, in operations of every kind.", "path", "direction")
	c.messages = define("messages_total", "Tagged and active messages.", "path", "direction")
	c.served = define("served_operations_total", "One-sided operations that the peer's node carried out.", "path")
	c.depth = define("queue_depth", "Operations and messages that are waiting.", "path", "queue")
	c.stored = define("queue_bytes", "Bytes that have come and wait for the program.", "path", "queue")
	c.fallbacks = define("fallbacks_total", "Times that something took a slower way.", "path", "kind")
	c.failures = define("failures_total", "Operations that failed.", "path", "cause")
	c.refused = define("refused_connections_total",
		"Connections that a listener turned away, before they had a path.", "reason")
	c.handlerQueue = define("handler_queue_depth", "Messages that wait for their handler.", "id")
	c.handlerRunning = define("handlers_running", "Messages that their handler is working on.", "id")
	c.handlerErrors = define("handler_errors_total",
		"Messages whose handler failed, that it never got, or whose callers gave up meanwhile.", "id", "cause")
	c.handlerLatency = define("handler_duration_seconds", "The time from a handler's start to its return.", "id")
	return c
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, f := range c.all {
		out <- f.desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	emit := func(f family, value uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(f.desc, f.kind, float64(value), labels...)
	}
	failures := func(f weft.Failures, path string) {
		for cause, count := range map[string]uint64{
			"peer_lost": f.PeerLost, "deadline": f.Deadline, "truncated": f.Truncated,
			"interrupted": f.Interrupted, "refused": f.Refused,
		} {
			emit(c.failures, count, path, cause)
		}
	}
	all := c.node.Stats()
	for _, p := range all.Paths {
		each := func(f family, values map[string]uint64) {
			for label, value := range values {
				emit(f, value, p.Transport, label)
			}
		}
		s, q := p.Stats, p.Queues
		emit(c.endpoints, uint64(p.Endpoints), p.Transport)
		emit(c.opened, p.Opened, p.Transport)
		emit(c.lost, p.Lost, p.Transport)
		emit(c.served, s.Served, p.Transport)
		each(c.bytes, map[string]uint64{"sent": s.BytesSent, "received": s.BytesReceived})
		sent := s.Eager + s.Rendezvous + s.Throttled + s.Active
		each(c.messages, map[string]uint64{"sent": sent, "received": s.Received})
		each(c.depth, map[string]uint64{
			"receives": uint64(q.Receives), "sends": uint64(q.Sends), "unmatched": uint64(q.Unmatched),
		})
		each(c.stored, map[string]uint64{"unmatched": uint64(q.UnmatchedBytes), "unread": uint64(q.Unread)})
		each(c.fallbacks, map[string]uint64{
			"path": p.Demoted, "throttled": s.Throttled, "gpu_staged": s.GPU.Staged,
			"rdma_copied": s.RDMA.Copies, "rail_lost": s.RDMA.RailsLost, "not_striped": s.Stripes.Fallbacks,
		})
		failures(s.Failed, p.Transport)
	}
	emit(c.depth, uint64(all.AnyPeerReceives), anyPath, "receives")
	failures(all.AnyPeerFailed, anyPath)
	for reason, count := range all.Refused {
		emit(c.refused, count, strings.ReplaceAll(reason, " ", "_"))
	}
	for _, h := range all.Handlers {
		id := strconv.Itoa(h.ID)
		emit(c.handlerQueue, uint64(h.Queued), id)
		emit(c.handlerRunning, uint64(h.Running), id)
		emit(c.handlerErrors, h.Failed, id, "failed")
		emit(c.handlerErrors, h.NotStarted, id, "not_started")
		emit(c.handlerErrors, h.Abandoned, id, "abandoned")
		out <- histogram(c.handlerLatency, h.Latency, id)
	}
}

func histogram(f family, h weft.Histogram, labels ...string) prometheus.Metric {
	buckets := map[float64]uint64{}
	for _, b := range h.Buckets {
		buckets[b.UpTo.Seconds()] = b.Count
	}
	return prometheus.MustNewConstHistogram(f.desc, h.Count, h.Sum.Seconds(), buckets, labels...)
}
