package faults

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// drop has both ends of the far cable drop this share of what arrives, in percent,
// so that neither sender is told. Until restore, dropped gives the lesser of their counts.
func (s *survivor) drop(percent int) (dropped func() int, restore func()) {
	s.Helper()
	ends := []*testproc.Host{s.here, s.far}
	for _, h := range ends {
		h.Run(fmt.Sprintf("nft add table ip faults ; add chain ip faults in { type filter hook input priority 0 ; } ; "+
			"add rule ip faults in iif %s numgen random mod 100 <= %d counter drop", farCable, percent-1))
	}
	count := func(h *testproc.Host) (packets int) {
		_, rest, _ := strings.Cut(h.Run("nft list table ip faults"), "counter packets")
		s.ok(second(fmt.Sscan(rest, &packets)))
		return packets
	}
	return func() int { return min(count(ends[0]), count(ends[1])) }, func() {
		for _, h := range ends {
			h.Run("nft delete table ip faults")
		}
	}
}

func (s *survivor) farPaths() []path { return s.paths[1:] }

// Guarantee 1. The handshakes and the closes are lossy too.
func TestPacketLossLosesNothing(t *testing.T) {
	// A short timeout would rightly take a run of bad luck for silence.
	survive(t, time.Hour, func(s *survivor) {
		for _, h := range []*testproc.Host{s.here, s.far} {
			h.Run("ip link set dev " + farCable + " gso_max_segs 1") // or dozens of packets would cross as one
		}
		dropped, _ := s.drop(2)
		peers := s.connectAll(s.farPaths(), lightLoad)
		for i := 0; i < 2 || dropped() < rounds(400); i++ {
			s.advance(peers...)
			if i == 10_000 {
				s.Fatalf("only %d packets were dropped", dropped())
			}
		}
		for _, p := range peers {
			p.stop()
		}
		for _, p := range peers {
			p.finish()
		}
		s.Logf("at least %d packets were dropped in each direction", dropped())
	})
}

// Guarantee 4.
func TestPartitionThatHealsLosesNothing(t *testing.T) {
	slow(t)
	const timeout = 20 * time.Second
	survive(t, timeout, func(s *survivor) {
		quiet, busy := s.connectAll(s.farPaths(), idle), s.connectAll(s.farPaths(), lightLoad)
		s.advance(busy...)
		dropped, restore := s.drop(100)
		time.Sleep(timeout/10 + timeout/100) // every connection loses a keep-alive probe
		s.advance()
		if dropped() == 0 {
			s.Fatal("no packet was dropped")
		}
		restore()
		s.advance(busy...)
		for _, p := range slices.Concat(busy, quiet) {
			p.finish()
		}
	})
}

// Guarantee 4.
func TestPartitionThatLastsLosesThePeerOnBothSides(t *testing.T) {
	slow(t)
	survive(t, shortestTimeout, func(s *survivor) {
		quiet, busy := s.connectAll(s.farPaths(), idle), s.connectAll(s.farPaths(), lightLoad)
		s.advance(busy...)
		for _, p := range quiet {
			p.unharmed()
		}
		_, restore := s.drop(100)
		cut := time.Now()
		peers := slices.Concat(busy, quiet)
		for _, p := range peers {
			s.advance()
			here, there := p.ended(weft.ErrPeerLost).Sub(cut), p.report()
			errs, _ := p.outcome()
			if !there.Lost || !strings.Contains(there.Errors, silence) || !strings.Contains(errs[0].Error(), silence) {
				s.Fatalf("the survivor has %v, and the peer:\n%s", errs[0], there.Errors)
			}
			if max(here, there.At.Sub(cut)) > shortestTimeout {
				s.Errorf("that is later than the timeout of %v:", shortestTimeout)
			}
			s.Logf("%s, with pauses of %v: lost here after %v, and there after %v",
				p.path.name, p.Pause, here.Round(time.Millisecond), there.At.Sub(cut).Round(time.Millisecond))
			p.release()
		}

		ctx, cancel := context.WithTimeout(background, 50*time.Millisecond)
		defer cancel()
		s.is(second(s.Dial(ctx, busy[1].script.Address)), context.DeadlineExceeded)

		restore()
		for _, p := range peers {
			p.join()
			if p.Pause != idle {
				s.advance(p)
			}
			p.finish()
		}
	})
}

const silence = "its host stopped answering"
