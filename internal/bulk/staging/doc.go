// Package staging queues the copies that a GPU makes for a connection, most of which stage data through
// the host.
//
// A staged transfer passes through chunks of pinned host memory, and the GPU fills or empties one chunk while
// the CPU works on the next. On the sending side a Reader (reader.go) downloads chunks ahead of the link. On the
// receiving side a Writer (writer.go) collects the payloads of frames in a chunk and uploads it. A direct
// transfer is a Pull, which copies from a mapping of the peer's memory. Within a host, a large staged transfer
// uses the slots of a Window (window.go), which both processes map, in place of chunks and frames. All of them
// go through the connection's Pipe (pipe.go), whose tickets say when copies are complete, and so do atomic
// operations (atomic.go). copy.go builds a blocking copy from these parts.
package staging
