package ofi

import (
	"context"
	"errors"
	"sync"
)

// standby keeps the devices of a link's closed rails open, until those are taken up again or the link closes.
// Rails fail and come back on the node's poller, which must not wait for a device to open or close.
type standby struct {
	node *node

	mu      sync.Mutex
	held    map[option]*device // The standby is one user of each.
	opening map[option]bool
	closed  bool
}

func newStandby(n *node) *standby {
	return &standby{node: n, held: map[option]*device{}, opening: map[option]bool{}}
}

var errOpening = errors.New("the device has yet to be opened again")

// use is node.useDevice for a device that is open. It has any other opened for a later call, and fails.
func (s *standby) use(o option) (*device, error) {
	if d := s.node.findDevice(o); d != nil {
		return d, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.opening[o] {
		s.opening[o] = true
		go s.open(o)
	}
	return nil, errOpening
}

func (s *standby) open(o option) {
	if d, err := s.node.useDevice(context.Background(), o); err == nil { // After a failure the next use tries again.
		s.hold(d)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.opening, o)
}

// hold takes over one use of d, in the place of any earlier one of the same device.
func (s *standby) hold(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release(d.option)
	s.held[d.option] = d
	if s.closed {
		s.release(d.option)
	}
}

// drop undoes hold.
func (s *standby) drop(o option) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release(o)
}

// release is drop for a caller that holds the lock.
func (s *standby) release(o option) {
	if d := s.held[o]; d != nil {
		delete(s.held, o)
		go s.node.releaseDevice(d)
	}
}

// close follows that of the link's rails. It waits for the devices that have no other user to close.
func (s *standby) close() {
	s.mu.Lock()
	held := s.held
	s.held, s.closed = map[option]*device{}, true
	s.mu.Unlock()
	for _, d := range held {
		s.node.releaseDevice(d)
	}
}
