// Package proto implements Weft's protocols, once for every transport: tagged messages, one-sided
// access, active messages, the byte stream, and the credits, flush and close that they share.
//
// It has no goroutines, clocks or system calls, and package progress decides when to poll, so a seed replays
// any failure. A Conn is the state of an endpoint, and its caller holds its lock. An Engine is what the
// connections of a node share, and has a lock of its own. An Op is one operation; lifecycle.go says which
// lock guards it.
//
// # A large send, from Send to its receive
//
//  1. On the sender, Conn.Send (send.go) begins the Op. The message is over the eager limit, so
//     postSend posts only an RTS, with the tag and the size, and awaitCTS keeps the Op in
//     sender.outgoing. With no room or credit, the Op first waits in sender.queue for fill (pump.go).
//  2. On the receiver, Conn.Progress (conn.go) polls the link, which passes each frame to
//     inbound.Frame (inbound.go). There onRTS looks for the oldest posted receive that matches
//     (posted.go). If there is none, the message waits as an unexpected one (unexpected.go) until
//     Conn.Recv (recv.go) finds it. Receives for any peer are in anypeer.go.
//  3. Either way, match (rendezvous.go) pairs the two. Then beginRendezvous puts the receive in
//     receiver.incoming, and askForBytes queues a CTS.
//  4. On the sender, onCTS (send.go) puts the Op in bulkQueue.ops, from which fillData (data.go)
//     posts Data frames as the link has room.
//  5. On the receiver, onData (data.go) copies each frame to the receive's buffer, or the link reads
//     it straight there through inbound.Room. After the last byte, completeIncoming (rendezvous.go)
//     completes the receive.
//  6. The send completes in sentAll (outbound.go), once the link no longer reads its buffer. If the
//     CTS asked for that, it first waits for a ReceiveAck; giveback.go says why.
//
// A mover (rounds.go) or CUDA IPC (ipc_export.go) can take the place of the Data frames.
// A small message is a single Eager frame, and fastpath.go has the shortest way to send and receive one.
//
// # The other traffic
//
//   - One-sided operations: access.go and remote.go are the initiator, target.go and region.go the
//     target, native.go has those that RDMA devices do, and watch.go waits for a word.
//   - Active messages: active.go sends them, and inbox.go holds them for their handlers.
//   - The byte stream: stream.go and tail.go.
//   - For all of them: credit.go, flush.go and close.go. explain.go and pending.go say what is waiting.
package proto
