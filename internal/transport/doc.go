// Package transport defines the interfaces between Weft's protocol and the transports that move its bytes. A
// transport carries frames (package wire) reliably and in order, and knows nothing of tags, regions
// or handlers. The implementations are in the folders below this one: shm, tcp, rdma/verbs and rdma/ofi.
//
// A new transport must implement two things, and be added to the list in package providers:
//
//   - A [Provider] (provider.go), which probes the host and connects two peers during the handshake.
//   - A [Link] (link.go), which posts and polls frames without blocking, and has a descriptor to sleep on.
//
// Every kind of traffic works over frames alone, so the rest is optional. The protocol finds these by type
// assertions on the Link: [Peeker] and [Gatherer] for speed, [Mapper] to map the peer's regions, [MultiRail]
// for RDMA devices, [Inspector] for diagnostics, and [Orphanable] for delivery after the process exits.
// Links that share a way to say which of them have work have a [Port] (port.go).
// A [Mover] (mover.go) moves large messages beside a link, between the programs' own buffers.
//
// Package tcp is the simplest example. A transport whose device delivers packets reliably can implement
// packet.Rail instead, and leave ordering, flow control and failover to package rdma/packet.
package transport
