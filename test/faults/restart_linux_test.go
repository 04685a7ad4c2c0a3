package faults

import (
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// Guarantees 4 and 10. Each successor listens at its first try, while the
// survivor still holds the endpoint of the one before.
func TestRestartOnTheSamePort(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		ctx, cancel := patient()
		defer cancel()
		for _, on := range s.paths {
			p := s.connect(on, script{Listens: true})
			s.advance(p)
			var keys [][]byte
			for range rounds(3) {
				old := p
				shortSleep(s.between(100*time.Microsecond, 10*time.Millisecond))
				old.kill()
				p = s.connect(on, old.script)
				if p.script.Address != old.script.Address {
					s.Fatalf("it moved from %s to %s", old.script.Address, p.script.Address)
				}
				s.advance(p)
				old.ended(weft.ErrPeerLost)
				old.release()
				keys = append(keys, old.peer.Keys[:]...)
				for _, key := range keys {
					s.is(second(p.ep.Attach(ctx, key)), weft.ErrKeyRefused)
				}
			}
			p.finish()
		}
	})
}
