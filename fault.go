package weft

import (
	"runtime/debug"

	"github.com/weftcomm/weft/internal/proto"
)

// A program can recover from a fault in its own buffer, with debug.SetPanicOnFault, and the node
// must then go on. So a call that touches the program's memory under the node's lock defers
// one of the methods here. That costs a tenth of a small message's time, so the fast paths do
// without. They are not taken by a goroutine that could recover, unless it has already read the
// buffer before it took the lock, which is quicker than finding that out.

// faultIsFatal reports whether a fault on this goroutine would end the process.
func faultIsFatal() bool {
	if debug.SetPanicOnFault(false) {
		debug.SetPanicOnFault(true)
		return false
	}
	return true
}

// unlock is deferred in place of the driver's Leave. c is the call's endpoint, or nil.
func (n *Node) unlock(c *proto.Conn) {
	defer n.driver.Unlock()
	if p := recover(); p != nil {
		n.driver.Repair(c, p)
		panic(p)
	}
}

// unlockOnPanic is unlock for a call that leaves the driver by itself if it returns.
func (n *Node) unlockOnPanic(c *proto.Conn) {
	if p := recover(); p != nil {
		defer n.driver.Unlock()
		n.driver.Repair(c, p)
		panic(p)
	}
}

// leaveOnPanic is deferred around a copy through the mapping, which could otherwise never be unmapped.
func (m *Remote) leaveOnPanic() {
	if p := recover(); p != nil {
		m.view.Leave()
		panic(p)
	}
}
