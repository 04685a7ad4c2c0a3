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
// A rank learns its place in the job (config.go, internal/launch) and finds the coordinator that rank 0 runs
// (join.go, rendezvous.go). Package internal/control hands out the ranks' addresses and decides whom to blame
// for a failure. Package internal/peer connects two ranks at their first use of each other. The calls are in
// job.go, collective.go, symmetric.go and flush.go.
package cluster
