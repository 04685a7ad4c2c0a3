// Package shm carries frames between two processes of one user through shared memory. A Unix socket passes
// the shared segment, wakes a sleeper, and reports the peer's death.
//
// connect_linux.go sets up the segment, and ring.go gives its layout. link.go posts frames and sleeps, and
// receive.go polls. stores.go and workingset.go tune the copies of large payloads. files_linux.go passes the
// files of regions.
package shm
