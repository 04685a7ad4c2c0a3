// Package mesh measures every ordered pair of a job's ranks, and names what is slow or dead.
//
// Rank 0 controls the run. It needs only its own link to each rank, over which it sends a command
// for each step and gets a reply. The stages, which survey.go runs in turn, are:
//
//  1. Rounds of disjoint links (schedule.go). A round has five steps: connect, and then latency and
//     bandwidth in each direction. Rank 0 sends the commands (controller.go, record.go), and each
//     rank receives them (serve.go) and measures (worker.go, exchange.go).
//  2. The pairs are grouped by kind, and each group gets its reference figures (group.go).
//  3. A pair that looks slow beside its group is an outlier. The likeliest cause of the outliers is
//     found (cause.go), and its pairs are measured again while all else is idle, in turn with a
//     healthy pair of their kind (recheck.go).
//  4. The findings (findings.go) go in the report (report.go), which is drawn as heat maps (heat.go)
//     for a terminal (terminal.go) or a page (page.go).
package mesh
