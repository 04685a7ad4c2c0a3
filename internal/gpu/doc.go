// Package gpu drives NVIDIA GPUs through the CUDA driver. The protocol reaches one as a mem.Device, RDMA as an
// mrcache.GPU, and programs through package cuda.
//
// The host learns of the GPU's progress from marks. A mark is a sequence number that a CUDA stream writes to
// pinned host memory when its earlier work is done, so polling needs no driver call. A stream is parked while it
// waits on the GPU for the host to release a mark.
//
//   - device.go opens a GPU, and runs driver calls with its context current.
//   - memory.go allocates, wraps and frees memory, and syncmemops.go orders it with cuMemcpy.
//   - queue.go makes the copies of transfers, on the streams of lane.go. pool.go lends their staging memory, and
//     bounce.go their bounce buffers.
//   - copy.go makes a program's own copies, also between two GPUs.
//   - stream.go has a program's CUDA streams, marks.go their marks, and await.go polls those.
//   - park.go decides when a stream may park, and watchdog.go ends the deadlocks that remain.
//   - ipc.go exports and imports memory by CUDA IPC, after peertest.go has tested the path between two GPUs, and
//     retain.go delays a free while a peer maps the memory. segment.go shares that of the virtual-memory allocator.
//   - rdma.go supports GPUDirect RDMA.
package gpu
