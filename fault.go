package weft

import "runtime/debug"

// A program can recover from a fault in its own buffer, with debug.SetPanicOnFault, and the node must then
// go on. So a call that touches the program's memory under an endpoint's lock defers one of the methods here.
// That costs a tenth of a small message's time, so the fast paths do without. A goroutine that could
// recover takes a fast path only if Buffer.Touch has read its buffer before it took the lock, so that any
// fault comes early. Touch is quicker than faultIsFatal, so it is tried first.

// faultIsFatal reports whether a fault on this goroutine would end the process.
func faultIsFatal() bool {
	if debug.SetPanicOnFault(false) {
		debug.SetPanicOnFault(true)
		return false
	}
	return true
}

// unlock is deferred in place of Member.Unlock, and also repairs the endpoint after a panic.
func (ep *Endpoint) unlock() {
	defer ep.member.Unlock()
	if p := recover(); p != nil {
		ep.member.Repair(p)
		panic(p)
	}
}

// unlockOnPanic is unlock for a call that releases the lock by itself when it returns normally.
func (ep *Endpoint) unlockOnPanic() {
	if p := recover(); p != nil {
		defer ep.member.Unlock()
		ep.member.Repair(p)
		panic(p)
	}
}

// withLock runs f under the endpoint's lock.
func (ep *Endpoint) withLock(f func()) {
	ep.member.Lock()
	defer ep.unlock()
	f()
}

// leaveOnPanic is deferred around a copy through the mapping, which could otherwise never be unmapped.
func (m *Remote) leaveOnPanic() {
	if p := recover(); p != nil {
		m.view.Leave()
		panic(p)
	}
}
