// Package ofi carries packets and large transfers over a reliable-datagram provider of libfabric, such as AWS's EFA.
// It assumes no order of the provider, and no wait object.
//
// offers_linux.go chooses the devices, and connect_linux.go pairs them with a peer's. On each device a node has one
// endpoint for the packets of all its links (device_linux.go), and each link has a rail on that (rail_linux.go).
//
// A program's own memory goes through a second endpoint, which the node's links also share (bulk_endpoint_linux.go).
// Only closing an endpoint is sure to take a buffer back from a provider, and that must not cost any link its rail.
// mover_linux.go is the transport.RDMAMover, session_linux.go sets it up with the peer's, and operation_linux.go
// posts its work.
package ofi

import "time"

// Config is the part of weft.Config that is about libfabric. The caller has validated it.
type Config struct {
	Devices []string
	Rails   int
	Timeout time.Duration
}
