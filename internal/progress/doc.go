// Package progress decides which goroutine polls a node's links, for how long, and how it sleeps.
//
// Each connection is a [Member] of the node's [Driver], and has a lock of its own (member.go). Whoever polls
// a link holds that lock, and skips a link whose lock is taken. So no goroutine waits for a connection that it
// has no business with.
//
// A link is hot or cold (links.go). A hot link is polled. A cold one is armed, so that its descriptor or its
// port says when it has work. A pass (pass.go) asks those which cold links are ready, and polls the hot ones.
//
// Three kinds of goroutine make passes:
//
//   - A goroutine of the program that waits for an operation (wait.go) spins: it polls its own link, and makes
//     passes in between (spin.go). When nothing has moved for a while, it arms the links and parks (waiter.go).
//   - The background poller sleeps on the descriptors of the cold links, and is also kicked when work is left
//     with nobody to poll for it. It spins until a goroutine of the program takes over (background.go).
//   - A timer makes a pass if nobody has for 2 ms (housekeeping.go).
//
// A node is crowded while it wakes more goroutines in turn than there are Ps (crowd.go). Spinning would
// then keep the others from running, so a goroutine that must wait parks at once, and links stay cold. The
// background poller wakes one goroutine for each link that is ready, and sleeps until all of those have run.
// Each polls its own link, so the copies and system calls are spread over the Ps.
//
// A node of package wefttest has a Driver in memory (memory.go), which never spins and has no timer.
//
// Locks are taken in this order: a Member's, the engine's, and the Driver's.
package progress
