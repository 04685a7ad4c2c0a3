// Package mem gives the rest of Weft safe types for raw memory, wherever that memory lies: in the Go heap, in a
// mapping that another process shares, or on a GPU. Pointer casts and the assembly for copies stay here, so that
// the protocols and transports need neither.
//
//   - buffer.go has Buffer, which describes the memory of an operation. number.go views bytes as numbers.
//   - gpu.go has Buffers of CUDA memory, and Device, the interface by which the protocols reach their GPU
//     without importing it. lease.go revokes such Buffers, and page.go tracks a peer's mappings of them.
//   - copy.go copies host memory, with the loops of cpu_amd64.s where they are faster.
//   - atomic.go performs atomic operations on words of a byte slice.
//   - slot.go has the cache-line Slot of a shared-memory ring, and other words that cores share.
package mem
