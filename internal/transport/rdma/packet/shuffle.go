package packet

import (
	"math/rand/v2"
	"slices"
)

// Shuffled returns a Rail without Fds that holds packets back at random, as EFA's
// paths do. It is for tests, over providers that happen to keep the order.
func Shuffled(r Rail) Rail { return &shuffled{Rail: r} }

type shuffled struct {
	Rail
	held []Packet
}

func (s *shuffled) Poll(into []Packet) (_ []Packet, err error) {
	s.held, err = s.Rail.Poll(s.held)
	rand.Shuffle(len(s.held), func(i, j int) { s.held[i], s.held[j] = s.held[j], s.held[i] })
	n := rand.IntN(len(s.held) + 1)
	into = append(into, s.held[:n]...)
	s.held = slices.Delete(s.held, 0, n)
	return into, err
}

func (*shuffled) Fds() []int { return nil }

func (s *shuffled) Sending() bool { return len(s.held) > 0 || s.Rail.Sending() }
