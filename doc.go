// Package weft moves data between processes over the fastest path they share:
// shared memory, RDMA through verbs or libfabric, or TCP.
//
// [Open] a [Node], then [Node.Listen] on one side and [Node.Dial] on the other.
// Each side gets an [Endpoint], which carries four kinds of traffic:
//
//   - Tagged messages: [Endpoint.Send] meets the oldest [Endpoint.Recv] with the
//     same [Tag].
//   - One-sided access: a node opens a [Region], and a peer with its key puts,
//     gets and performs atomic operations through a [Remote].
//   - Active messages: [Endpoint.SendActive] and [Endpoint.Call] run a [Handler]
//     on the peer. For a service, see [Node.Serve], [Node.Shutdown] and [Client].
//   - A byte stream: [Conn] is a [net.Conn], for net/http, gRPC and the like.
//
// Package cuda gives the first three GPU memory, and orders operations with kernels.
// Package cluster makes a job of the processes that a launcher has started.
//
// Every method may be called from any goroutine, and nothing has to be called
// to keep data moving. Messages match receives in the order sent. A [Buffer]
// belongs to Weft from the start of an operation until the call returns or
// the [Request] completes, and never after that, whatever the outcome.
//
// A node listens beyond loopback only with credentials; see [Config.Secret]. When
// something hangs, [Node.Snapshot] and [Config.Watchdog] say what it waits for.
//
// # Errors
//
// Test errors with [errors.Is]. Besides this package's own, they can be:
//
//   - [io.EOF]: the peer has closed. A receive returns it, unwrapped, once no
//     message that it could match remains. A send, flush or close wraps it, and
//     then the peer's messages may still wait to be received.
//   - [net.ErrClosed]: this side has closed the endpoint, listener or node.
//   - The error of the call's context.
//   - [errors.ErrUnsupported]: no permitted transport can be used.
//
// # Compatibility
//
// A program that is written against a release keeps working with later ones, and
// with peers that run them. Structs may gain fields, so name those that a literal
// sets. The wording of errors and reasons may change.
package weft
