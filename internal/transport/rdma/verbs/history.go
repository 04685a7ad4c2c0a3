package verbs

import (
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// A node remembers up to maxFailures pairs that have failed in handshakes, each for failureLife.
	maxFailures = 256
	failureLife = 2 * time.Minute
)

// history holds the pairs that have failed lately, so that later handshakes do not wait for them again.
type history struct {
	mu       sync.Mutex
	failures []failedPair // The oldest is first.
}

type failedPair struct {
	cabling
	peer netip.Addr // This is the GID of the peer's end.
	why  error
	at   time.Duration
}

// cabling is what a pair has in common with the pair of the same ports to another host.
type cabling struct {
	kind                  kind
	gid                   netip.Addr
	myDevice, theirDevice string
	myPort, theirPort     int
}

func cablingOf(mine, theirs address) cabling {
	return cabling{mine.Kind, mine.GID, mine.Device, theirs.Device, mine.Port, theirs.Port}
}

func (h *history) add(mine, theirs address, why error, now time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.drop(mine, theirs)
	h.failures = append(h.failures, failedPair{cablingOf(mine, theirs), theirs.GID, why, now})
	h.failures = slices.Delete(h.failures, 0, max(len(h.failures)-maxFailures, 0))
}

// forgive forgets a pair that has worked.
func (h *history) forgive(mine, theirs address) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.drop(mine, theirs)
}

func (h *history) drop(mine, theirs address) {
	c := cablingOf(mine, theirs)
	h.failures = slices.DeleteFunc(h.failures, func(f failedPair) bool { return f.cabling == c && f.peer == theirs.GID })
}

func (h *history) clear() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failures = nil
}

// suspects returns the pairs that have failed lately, and why. Ports that have failed with two other hosts are
// suspect with every host, so that a fabric whose rails are apart costs two waits, and not one for each peer.
func (h *history) suspects(mine, theirs []address, now time.Duration) map[pair]error {
	h.mu.Lock()
	h.failures = slices.DeleteFunc(h.failures, func(f failedPair) bool { return now-f.at >= failureLife })
	byCabling := map[cabling][]failedPair{}
	for _, f := range h.failures {
		byCabling[f.cabling] = append(byCabling[f.cabling], f)
	}
	h.mu.Unlock()
	found := map[pair]error{}
	for i, a := range mine {
		for j, b := range theirs {
			same := byCabling[cablingOf(a, b)]
			if a.Atomics || b.Atomics {
				continue // Another first rail would let atomic operations lose updates, so this is always tried.
			}
			if len(same) > 1 || len(same) == 1 && same[0].peer == b.GID {
				found[pair{i, j}] = same[len(same)-1].why
			}
		}
	}
	return found
}
