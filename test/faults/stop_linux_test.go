package faults

import (
	"syscall"
	"testing"
	"time"
)

// shortestTimeout is the least that Config.PeerTimeout may be.
const shortestTimeout = 5 * time.Second

// roles lists whether a peer listens: both ways, or in a short run either.
func (s *survivor) roles() []bool {
	if testing.Short() {
		return []bool{s.rng.IntN(2) == 0}
	}
	return []bool{false, true}
}

// connectAll connects a peer in each role, on each path.
func (s *survivor) connectAll(paths []path, pause time.Duration) (peers []*peer) {
	s.Helper()
	for _, on := range paths {
		for _, listens := range s.roles() {
			peers = append(peers, s.connect(on, script{trafficMode: trafficMode{Pause: pause}, Listens: listens}))
		}
	}
	return peers
}

// Guarantee 4.
func TestStopAndContinueLosesNothing(t *testing.T) {
	survive(t, shortestTimeout, func(s *survivor) {
		for _, on := range s.paths {
			for _, listens := range s.roles() {
				p := s.connect(on, script{Listens: listens})
				for i := range rounds(12) {
					shortSleep(s.between(10*time.Microsecond, 10*time.Millisecond))
					p.child.Stop()
					shortSleep(s.between(10*time.Microsecond, 20*time.Millisecond))
					if i%5 == 0 {
						s.advance()
					}
					p.child.Signal(syscall.SIGCONT)
				}
				s.advance(p)
				p.finish()
			}
		}
	})
}

// Guarantee 4.
func TestStopBeyondThePeerTimeoutLosesNothing(t *testing.T) {
	slow(t)
	survive(t, shortestTimeout, func(s *survivor) {
		var busy []*peer
		for _, on := range s.paths {
			p := s.connect(on, script{})
			s.advance(p)
			shortSleep(s.between(100*time.Microsecond, 10*time.Millisecond))
			p.child.Stop()
			busy = append(busy, p)
		}
		quiet := s.connectAll(s.paths, idle)
		for _, p := range quiet {
			p.child.Stop()
		}
		for start := time.Now(); time.Since(start) < shortestTimeout+time.Second; time.Sleep(100 * time.Millisecond) {
			s.advance()
		}
		for _, p := range busy {
			p.child.Signal(syscall.SIGCONT)
			s.advance(p)
			p.finish()
		}
		for _, p := range quiet {
			p.child.Signal(syscall.SIGCONT)
			p.finish()
		}
	})
}
