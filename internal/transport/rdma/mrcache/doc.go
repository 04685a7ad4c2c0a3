// Package mrcache caches the registrations of a program's memory with RDMA devices, for as long as they are
// sure to name the same memory.
//
// A registration holds the pages that lay at its addresses when it was made. Weft hooks
// no allocator, so it keeps one only where something else says when those pages go:
//
//   - Go's heap, where a weak pointer ends before its object's memory is used again.
//   - An Extent, whose owner has promised to leave it in place.
//   - A GPU's allocation, whose id the driver never uses again.
//
// Any other memory is registered anew for each transfer.
package mrcache
