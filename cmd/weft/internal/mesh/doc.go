// Package mesh measures every ordered pair of a job's ranks, and names what is slow or dead.
//
// Rank 0 controls the run. It needs only its own link to each rank, over which it sends a command
// for each step and gets a reply. The stages, which survey.go runs in turn, are:
//
//  1. Each rank describes its transports and ports (inventory.go). The members of the mesh are then
//     the ranks, or their single cards (layout.go, cards.go).
//  2. Rounds of disjoint links (schedule.go). A round connects, and then measures latency and
//     bandwidth in each direction. Rank 0 sends the commands (controller*.go, record.go), and each
//     rank receives them (serve.go), measures (worker.go, exchange.go, stream.go, flood.go) and
//     describes its end of the link (end.go).
//  3. If links have shared a network, a sample is measured again without that (sample.go). The pairs
//     are grouped by kind, and each group gets its reference figures (group.go).
//  4. A pair that looks slow beside its group is an outlier. The likeliest cause of the outliers is
//     found (cause.go), and its pairs are measured again while all else is idle, in turn with a
//     healthy pair of their kind (recheck.go). So are those that miss a threshold (floor.go, misses.go).
//  5. Each member receives an incast, if that is the pattern (incast.go).
//  6. The ranks read their ports and counters again. Ports and paths are judged by what the ranks have
//     said of them (judge_ports.go, judge_paths.go, defect.go).
//  7. The findings (findings.go, names.go) go in the report (report.go), which is drawn as heat maps
//     (heat.go) and tables (tables.go) for a terminal (terminal.go) or a page (page.go).
package mesh
