// Package gpu tests GPU memory and CUDA streams, mostly over shared memory. It has only tests.
//
// They run on a simulated driver, or with WEFT_TEST_GPU set on a real one, as bench/gpu.sh does.
// The GPU tests that run on every path are in test/conformance.
package gpu
