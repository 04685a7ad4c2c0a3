package perf

import (
	"fmt"
	"strings"

	"github.com/weftcomm/weft"
)

// Test is one kind of measurement.
type Test struct {
	Name    string
	Summary string

	Family      Family
	PingPong    bool // Each iteration is a round trip, and counts as two messages.
	Clients     bool // Its threads are the clients of one server, and each side has one node for them all.
	Sync        bool // Its sends are synchronous.
	Batch       bool // Each iteration is a batch of blocks.
	Fetches     bool // Each iteration waits for the target.
	WrapsStream bool // Its CUDA stream is a caller's own, from WrapStream.
	Atomic      weft.AtomicOp

	window   int  // This many operations are outstanding by default. Zero means one.
	minSize  int  // This is the smallest size that it takes.
	hostOnly bool // Its data cannot be in GPU memory.
}

// Family is the kind of operation that a test measures.
type Family int

// The families of tests.
const (
	Tagged Family = iota + 1
	Active
	Stream  // These tests use a net.Conn.
	Ordered // These tests enqueue tagged messages on a CUDA stream.
	Put
	Get
	Signal
	Atomic
)

// OneSided reports whether the test's target is a region.
func (t Test) OneSided() bool {
	return t.Family == Put || t.Family == Get || t.Family == Signal || t.Family == Atomic
}

// Messages returns how many messages an iteration counts as.
func (t Test) Messages() int64 {
	if t.PingPong {
		return 2
	}
	return 1
}

// maxThreads returns the most threads that the test takes.
func (t Test) maxThreads() int {
	if t.Clients {
		return MaxClients
	}
	return MaxThreads
}

// Tests lists every test.
func Tests() []Test {
	atomic := func(name, summary string, op weft.AtomicOp, fetches bool) Test {
		return Test{Name: name, Summary: summary, Family: Atomic, Atomic: op, Fetches: fetches}
	}
	return []Test{
		{Name: "tag_lat", Summary: "tagged ping-pong", Family: Tagged, PingPong: true},
		{Name: "tag_bw", Summary: "a stream of tagged messages", window: 32, Family: Tagged},
		{Name: "tag_sync_lat", Summary: "ping-pong of synchronous sends", Family: Tagged, PingPong: true, Sync: true},
		{Name: "tag_sync_bw", Summary: "a stream of synchronous sends", window: 32, Family: Tagged, Sync: true},
		{Name: "ucp_put_lat", Summary: "ping-pong of puts", Family: Put, PingPong: true, minSize: 1},
		{Name: "ucp_put_bw", Summary: "a stream of puts", window: 32, Family: Put},
		{Name: "ucp_get", Summary: "gets", Family: Get, Fetches: true},
		atomic("ucp_add", "a stream of atomic adds", weft.AtomicAdd, false),
		atomic("ucp_fadd", "atomic fetch-and-add", weft.AtomicAdd, true),
		atomic("ucp_swap", "atomic swap", weft.AtomicSwap, true),
		atomic("ucp_cswap", "atomic compare-and-swap", weft.AtomicCompareSwap, true),
		{Name: "ucp_am_lat", Summary: "ping-pong of active messages", Family: Active, PingPong: true},
		{Name: "ucp_am_bw", Summary: "a stream of active messages", window: 32, Family: Active},
		{Name: "stream_lat", Summary: "ping-pong on a net.Conn", Family: Stream, PingPong: true, minSize: 1, hostOnly: true},
		{Name: "stream_bw", Summary: "writes to a net.Conn", Family: Stream, minSize: 1, hostOnly: true},
		{
			Name: "tag_clients_lat", Summary: "tagged requests from -T clients, on one node",
			Family: Tagged, PingPong: true, Clients: true, hostOnly: true,
		},
		{
			Name: "stream_clients_lat", Summary: "the same on a net.Conn for each client",
			Family: Stream, PingPong: true, Clients: true, minSize: 1, hostOnly: true,
		},
		{Name: "put_signal_lat", Summary: "ping-pong of puts with a signal", Family: Signal, PingPong: true},
		{Name: "put_signal_bw", Summary: "a stream of puts with a signal", window: 32, Family: Signal},
		{Name: "put_batch", Summary: "puts of --blocks scattered blocks", Family: Put, Batch: true},
		{Name: "get_batch", Summary: "gets of --blocks scattered blocks", Family: Get, Batch: true, Fetches: true},
		{Name: "cuda_lat", Summary: "tagged ping-pong, ordered on CUDA streams", Family: Ordered, PingPong: true},
		{
			Name: "cuda_wrap_lat", Summary: "the same on a caller's streams, which park",
			Family: Ordered, PingPong: true, WrapsStream: true,
		},
	}
}

// nearest gives the closest test to each of those that ucx_perftest runs on UCT,
// the layer below UCX's protocols.
var nearest = map[string]string{
	"am_lat": "ucp_am_lat", "am_bw": "ucp_am_bw", "put_lat": "ucp_put_lat", "put_bw": "ucp_put_bw",
	"get": "ucp_get", "get_bw": "ucp_get -O 32", "add_lat": "ucp_fadd", "add_mr": "ucp_add",
	"fadd": "ucp_fadd", "swap": "ucp_swap", "cswap": "ucp_cswap",
}

// FindTest looks a test up by name.
func FindTest(name string) (Test, error) {
	var names []string
	for _, t := range Tests() {
		if t.Name == name {
			return t, nil
		}
		names = append(names, t.Name)
	}
	if other, ok := nearest[name]; ok {
		return Test{}, fmt.Errorf("%s is a test of UCT, a layer that Weft does not have; the nearest is -t %s", name, other)
	}
	return Test{}, fmt.Errorf("unknown test %q; the tests are %s", name, strings.Join(names, ", "))
}
