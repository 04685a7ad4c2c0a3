// Package perf measures Weft through its public API, between a client and a server, and reports
// the results.
//
// A run is a list of cases, each of which is one test at one size. The client sends each case to
// the server on a control endpoint. Both sides then make a worker for each thread, with a node and
// an endpoint of its own. The client's workers run rounds of the test's loop, first to warm up and
// then timed, and the client sends the server the result.
//
// The files, by stage:
//
//   - What to run: tests.go lists the tests, and case.go and options.go check a case. suite.go has
//     the default cases.
//   - The two sides: client.go and server.go, with their protocol in control.go. accept.go chooses
//     the client among the server's callers, and result_check.go checks its results. examine.go has
//     both sides for weft doctor. spawn.go and loopback.go start a server on this host.
//   - The workers: worker.go and worker_group.go. Their memory is in memory.go, vector.go and
//     region.go, and the patterns that verify it are in verify.go.
//   - The loops: tagged.go, stepwise.go (probing and polling), ordered.go (on CUDA streams),
//     active.go, stream.go (a net.Conn), transfer.go (puts and gets), put_pong.go and atomics.go.
//     solo.go runs both sides of a loop on one goroutine.
//   - The figures: meter.go times one worker, timeline.go follows them all, result.go adds them up,
//     and thresholds.go passes or fails the result.
//   - The reports: table.go has Weft's tables, layout.go and banner.go have ucx_perftest's output,
//     and document.go gathers the results for a file.
//
// payload.go and stopwatch.go lend buffers and a meter to weft mesh, which has loops of its own.
package perf
