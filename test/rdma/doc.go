// Package rdma tests what only the RDMA transports do: rails, failover, memory registration and GPUDirect.
// It has only tests.
//
// They need the soft-RoCE devices of scripts/rdma-vm, and skip elsewhere. Run them with scripts/test-rdma.sh verbs.
// Those with OFI or EFA in their names need libfabric instead, and scripts/test-rdma.sh ofi runs them.
package rdma
