// Package bench measures what weft perf does not: a plain program's latency, load beside sockets,
// a shared CPU, joining a job, and the cost of being idle. docs/reference/performance.md has the
// commands and the figures.
package bench
