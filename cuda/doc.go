// Package cuda lets Weft's operations use the memory of NVIDIA GPUs, and orders them with CUDA streams.
//
// A [Memory] yields buffers for every operation of package weft: tagged messages, active messages, put, get and
// batches. The two sides of a transfer choose their kinds of memory independently. Such an operation is not
// ordered with any CUDA stream, so the GPU work that produces or consumes its bytes must not overlap it. A
// [Stream] orders operations with kernels.
//
// The driver's library is opened at run time. Any goroutine may call anything:
// Weft uses each GPU's primary context, which is the CUDA runtime's, and leaves
// the calling thread's current context as it was.
package cuda
