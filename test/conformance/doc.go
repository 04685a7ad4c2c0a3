// Package conformance holds the guarantees that every path must keep. It has only tests.
//
// Each test runs on shared memory, TCP and encrypted TCP, and most also on the simulator. WEFT_TEST_PATH names one
// transport to use in place of those, which is how scripts/test-rdma.sh runs the suite over verbs and libfabric.
// A test that names its own path belongs in test/host or test/gpu.
package conformance
