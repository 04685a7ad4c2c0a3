// Package verbs is the transport for InfiniBand and RoCE, on reliable connected (RC) queue pairs.
//
// Set-up lists the devices' addresses (addresses_linux.go), pairs them with the peer's (route.go), and connects
// one queue pair for each rail (connect_linux.go). history.go remembers the pairs that have failed.
//
// Frames travel in the packets of package packet. A rail (rail_linux.go) sends and receives them, and
// reopen_linux.go replaces one that has failed. The rails of a node (node_linux.go) share a device's completion
// queues (queues_linux.go) and receive buffers (pool_linux.go). All nodes share the device (device_linux.go).
//
// Large messages and one-sided operations go through the RDMA mover (mover_linux.go). It opens further sets
// of queue pairs on demand (qpset_linux.go), cuts each operation into work requests (operation_linux.go), and
// posts and completes those (qp_linux.go). register_linux.go registers the memory.
package verbs
