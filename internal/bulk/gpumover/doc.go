// Package gpumover implements transport.GPUMover: it moves the bytes of one connection to and from GPUs.
//
// A mover (mover.go) has a pipe of package staging on each GPU that the connection has used, and the shares of
// package ipc. A transfer (transfer.go) goes one of two ways. A staged one (staged.go) passes through pinned
// memory to or from the connection's frames. In a direct one (direct.go) the receiver's GPU copies straight
// from the sender's memory, by CUDA IPC. If it cannot map that, the sender's GPU first copies the bytes to bounce
// buffers (bounce.go).
//
// A copy is begun and then polled for. Only a transfer that is cut short waits for its copies, since they must
// not outlast it.
package gpumover
