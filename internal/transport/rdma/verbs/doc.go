// Package verbs is the transport for InfiniBand and RoCE, on reliable connected (RC) queue pairs.
//
// Set-up lists the devices' addresses (device_linux.go), pairs them with the peer's (route.go), and connects
// one queue pair for each rail (connect_linux.go).
//
// Frames travel in the packets of package packet. A rail (rail_linux.go) sends them, and receives them
// through a shared receive queue (srq_linux.go).
//
// Large messages and one-sided operations go through the RDMA mover (mover_linux.go). It opens further sets
// of queue pairs on demand (qpset_linux.go), cuts each operation into work requests (operation_linux.go), and
// posts and completes those (qp_linux.go). register_linux.go registers the memory.
package verbs
