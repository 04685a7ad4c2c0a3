// Package rdma tests what only the verbs transport does: rails, failover, memory registration and GPUDirect.
// It has only tests.
//
// They need the soft-RoCE devices of scripts/rdma-vm, and skip elsewhere. Run them with scripts/test-rdma.sh verbs.
package rdma
