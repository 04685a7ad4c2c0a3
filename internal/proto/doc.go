// Package proto implements Weft's protocols, once for every transport: tagged messages, one-sided
// access, active messages, the byte stream, and the credits, flush and close that they share.
//
// It has no goroutines, clocks or system calls, and package progress decides when to poll, so a seed replays
// any failure. A Conn is the state of an endpoint, and its caller holds its lock. An Engine is what the
// connections of a node share, and has a lock of its own. An Op is one operation; lifecycle.go says which
// lock guards it.
//
// # The parts of a connection
//
// Conn itself has what the protocols share: the link (conn.go, inbound.go), the control queue and the
// scheduler (pump.go), the life of an operation (lifecycle.go, outbound.go) and the close (close.go).
// Each protocol is a field of Conn, with its own state and methods, and a pointer back to the Conn.
//
//   - sender (send.go) sends tagged messages, and credit (credit.go) limits them.
//   - matcher (recv.go, anypeer.go, claim.go) brings messages and receives together.
//   - receiver (rendezvous.go, giveback.go) gets the bytes of a message that has matched.
//   - bulkQueue (data.go) posts the Data frames of large sends and of the peer's gets.
//   - initiator (access.go, remote.go) has this side's one-sided operations, and target (target.go,
//     region.go, expose.go) the peer's. watch.go waits for a word, and wakeup.go wakes the waiter.
//   - ActiveMessages sends active messages (active.go) and makes calls (call.go). It takes in the peer's
//     (arrival.go, incoming.go, payload.go), and holds them for their handlers (handlers.go, inbox.go, service.go).
//   - Stream (stream.go, tail.go) is the byte stream.
//   - flusher (flush.go) has the flushes and fences.
//   - StatusQuery (status.go) asks what the peer has pending.
//   - moverTasks (mover.go) starts work on the mover: moverRounds (rounds.go, rounds_access.go) gives it large
//     transfers, and native (native.go) gives an RDMA mover one-sided operations.
//   - gpuState (gpu.go) gives CUDA buffers to the GPU mover, which stages their bytes (staged.go,
//     window.go) or copies them between the processes (direct.go). gpuword.go has the words of a GPU's region.
//
// One protocol changes another's state only through that one's methods. The functions that every small
// message goes through, such as Conn.Send, Conn.onEager and those of fastpath.go, are methods of Conn and
// use the protocols' fields directly, which saves the load of the pointer back. explain.go and pending.go
// read any field, to say what is waiting.
//
// # A large send, from Send to its receive
//
//  1. On the sender, Conn.Send (send.go) begins the Op. The message is over the eager limit, so
//     Conn.postSend posts only an RTS, with the tag and the size, and sender.awaitCTS keeps the Op in
//     sender.outgoing. With no room or credit, the Op first waits in sender.queue for Conn.fill (pump.go).
//  2. On the receiver, Conn.Progress (conn.go) polls the link, which passes each frame to
//     inbound.Frame (inbound.go). Then receiver.onRTS (rendezvous.go) has matcher.takeReceive (recv.go) look for
//     the oldest posted receive that matches (posted.go). If there is none, the message waits as an
//     unexpected one (unexpected.go) until Conn.Recv finds it. Receives for any peer are in anypeer.go.
//  3. Either way, receiver.match pairs the two. Then receiver.beginRendezvous puts the receive in
//     receiver.incoming, and receiver.askForBytes queues a CTS.
//  4. On the sender, sender.onCTS puts the Op in the bulkQueue (data.go), whose fill posts Data frames as
//     the link has room.
//  5. On the receiver, Conn.onData (data.go) copies each frame to the receive's buffer, or the link reads
//     it straight there through inbound.Room. After the last byte, receiver.complete completes the receive.
//  6. The send completes in Conn.sentAll (outbound.go), once the link no longer reads its buffer. If the
//     CTS asked for that, it first waits for a ReceiveAck; giveback.go says why.
//
// A mover (rounds.go) or the GPU mover (direct.go) can take the place of the Data frames.
// A small message is a single Eager frame, and fastpath.go has the shortest way to send and receive one.
package proto
