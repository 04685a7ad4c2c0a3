// Package perftest implements the eight ib_ programs, which replace those of perftest. It drives verbs
// directly, and speaks perftest's protocol, so either end of a run can be perftest itself.
//
// Run, in session.go, takes one end through these stages:
//
//  1. Open the device's port (port.go) and the control connection (meet.go, control.go). That is a TCP
//     socket (socket.go, accept.go), or with -R or -z an RC connection (cm.go, cm_channel.go).
//  2. Exchange versions and sizes (handshake.go), and compare the settings (negotiation.go). A server
//     takes those of its client that it can (follow.go).
//  3. Bind to the device's NUMA node (affinity.go), register the memory (memory.go), and create and connect
//     the queue pairs, or QPs (connect.go, path.go, qp_info.go).
//  4. Measure each size (measure.go) with the loop of bandwidth.go or latency.go. Both post work
//     requests and poll completions through qp_group.go, and keep time through monitor.go.
//  5. Print the results (banner.go, text.go, port_counters.go), check them (floors.go), and write
//     the result files (files.go).
package perftest
