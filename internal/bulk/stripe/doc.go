// Package stripe moves large messages, puts and gets over several TCP connections at once, since clouds cap a single
// flow far below the card, and one core cannot encrypt as fast as a card sends.
//
// An endpoint's [Mover] opens a set of connections, the stripes, when a large message first needs them, and
// closes the set when it has been idle for a while (set.go). The endpoint's dialler dials them when the other side
// invites it, and each side proves that it knows a secret from the endpoint's handshake (connect.go).
//
// A transfer is cut into one contiguous part for each stripe. A stripe is a TCP link with a goroutine for each
// direction, so its system calls and its cipher run on any core, with no endpoint locked (stripe.go). If anything
// goes wrong, the whole set ends, its transfers fail, and the protocol sends their bytes in frames.
//
// Locks are taken in this order: a stripe's, and the Mover's.
package stripe
