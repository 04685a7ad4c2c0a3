// Package cluster makes a job of the processes that a launcher has started.
//
// Each calls [Join], under mpiexec, mpirun, oshrun, srun or torchrun, or with a rank and a
// rendezvous address in its environment. A process that nothing launched is a job of one.
// The ranks then have:
//
//   - An endpoint to any other rank, connected at its first use: [Job.Endpoint].
//   - Collective calls, each in about log2(size) steps: [Job.Barrier], [Job.Broadcast]
//     and [Job.AllGather].
//   - Symmetric regions, as in OpenSHMEM: [Job.Allocate].
//
// Every method may be called from any goroutine. All ranks must make the same collective
// calls in the same order. Those use connections of their own, so every tag, handler id
// and stream of an endpoint is the program's.
//
// # Errors
//
// A job fails when a rank is lost, or when a collective call fails on any rank, even by its
// context. From then on every collective call and [Symmetric.WaitUntil] returns a [*RankError]
// that names the rank to blame. Endpoints and one-sided operations between the other
// ranks go on working.
//
// # Implementation
//
// Rank 0 runs a coordinator, to which every rank has a control connection. A job has four stages:
//
//  1. Joining. A rank learns its place (config.go, internal/launch) and registers (join.go). The coordinator
//     (coordinator.go) sends every rank the table of addresses (table.go). A rank's end of the control
//     connection is in control.go, and the messages on it are in record.go.
//  2. Connecting. Two ranks connect at their first use of each other (peers.go, handshake.go), through
//     interfaces that tests can simulate (network.go).
//  3. Communicating. The calls are in job.go, collective.go, symmetric.go and flush.go.
//  4. Failing. A rank tells the coordinator what it has seen (failure.go). The coordinator checks the suspects
//     (coordinator_suspect.go), and sends all ranks one failure report (coordinator_report.go), which becomes
//     their error (errors.go). Without a coordinator, the ranks forward the report to each other (relay.go).
package cluster
