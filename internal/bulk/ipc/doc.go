// Package ipc keeps the CUDA allocations that the two sides of a connection have shared with each other.
//
// The side with a transfer's source is the exporter (export.go). It shares each allocation once, in a slot, and
// then describes bytes as spans of those slots. The importer (import.go) opens a share at its first use, and
// turns a list of spans into buffers that its own GPU can copy from. Memory of the virtual-memory allocator is
// shared one segment at a time (segment.go).
//
// Before its first allocation, an exporter shares a page of host memory. That holds the guard of a put, and a
// receipt for each share, which the importer signs when it has closed its mapping.
package ipc
