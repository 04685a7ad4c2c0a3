// Package faults holds the guarantees under faults, between real processes in
// network namespaces of their own. It has only tests, which need Linux and root.
//
// Each test is one node, the survivor, which is used through the public API alone.
// Its peers are killed, stopped or cut off, or they break the protocol, while two
// bystanders go on with traffic that checks itself. At the end the survivor holds
// no more than it did at the start.
//
// A longer run:
//
//	go test ./test/faults -v -run Kills -kills 1000 -seed 7
package faults
