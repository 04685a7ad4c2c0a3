// Package loss lets a job learn that an endpoint has lost its peer before the program does.
//
// A program often exits on that error. An observer that sees both processes end cannot tell which one failed
// first, unless the second has reported the loss before it exits.
package loss

import "sync"

// watchers maps a *weft.Endpoint to its func(). Only error paths read it.
var watchers sync.Map

// Watch makes Report call f for an endpoint, until Forget. The node may be locked during the call, so f must not
// use the node, and must return within a bounded time.
func Watch(endpoint any, f func()) { watchers.Store(endpoint, f) }

// Forget undoes Watch.
func Forget(endpoint any) { watchers.Delete(endpoint) }

// Report is called before an operation on an endpoint returns weft.ErrPeerLost.
func Report(endpoint any) {
	f, watched := watchers.Load(endpoint)
	if watched {
		f.(func())()
	}
}
