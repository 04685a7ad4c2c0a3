// Package progress decides which goroutine polls a node's links, for how long, and how it sleeps.
//
// A link is hot or cold. A hot link is polled. A cold one is armed, so that its descriptor becomes
// ready when there is work. Whoever polls holds the node's lock (lock.go), and only one goroutine,
// the spinner, polls in a loop (spin.go). There are three candidates:
//
//   - A goroutine of the program polls while it waits for an operation (Wait, in wait.go). It tries the
//     engine's fast path, and then spins over all the hot links. When nothing has moved for up to 200 µs, it
//     arms them all and parks until its operation completes.
//   - The event loop sleeps on the descriptors of the cold links. When one wakes, the loop makes it hot and
//     spins, until one of the program's goroutines takes over or all is quiet again (background.go).
//   - The background poller spins over hot links that nobody else polls. Unlock kicks it if a call leaves
//     work behind, and its timer fires if nobody has polled for 2 ms (background.go).
//
// Whoever polls also does the housekeeping: arming links that have been quiet for a tick, and sweeping
// for timeouts four times a second (driver.go).
package progress
