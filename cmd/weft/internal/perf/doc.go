// Package perf describes the cases that weft perf measures, each of which is one test at one size.
//
// tests.go lists the tests, and memory.go the kinds of memory. case.go and options.go check a case and
// make its Plan, suite.go has the default cases, outcome.go what a run reports besides
// results, and thresholds.go passes or fails a result.
//
// Package loops times a case, package session runs cases between a client and a server, and package
// report prints the results. Each imports this package, and session also imports loops.
// Package ucxenv turns UCX's variables into the settings of a run.
package perf
