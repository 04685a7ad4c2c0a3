package wire

import "encoding/binary"

// MaxStatusPatterns is the most receives that a PeerStatus describes.
const MaxStatusPatterns = 4

// PeerStatus is the payload of a StatusReply: what its sender has pending on the connection.
type PeerStatus struct {
	Receives uint64 // Posted receives that name this peer.
	AnyPeer  uint64 // Posted receives for any peer. Their tags are not disclosed.
	Sends    uint64 // Pending sends of tagged messages.

	// Oldest describes the first of Receives, up to MaxStatusPatterns.
	Oldest []Pattern
}

// Pattern is the tag and the mask of a receive.
type Pattern struct{ Tag, Ignore uint64 }

// AppendPeerStatus encodes s.
func AppendPeerStatus(p []byte, s PeerStatus) []byte {
	for _, word := range [...]uint64{s.Receives, s.AnyPeer, s.Sends} {
		p = binary.LittleEndian.AppendUint64(p, word)
	}
	for _, o := range s.Oldest {
		p = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(p, o.Tag), o.Ignore)
	}
	return p
}

// ParsePeerStatus decodes a PeerStatus. It ignores any bytes that follow, which a later version may add.
func ParsePeerStatus(p []byte) (s PeerStatus, ok bool) {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(p[8*i:]) }
	if len(p) < 3*8 {
		return s, false
	}
	s = PeerStatus{Receives: word(0), AnyPeer: word(1), Sends: word(2)}
	patterns := int(min(s.Receives, MaxStatusPatterns))
	if len(p) < (3+2*patterns)*8 {
		return PeerStatus{}, false
	}
	for i := range patterns {
		s.Oldest = append(s.Oldest, Pattern{word(3 + 2*i), word(4 + 2*i)})
	}
	return s, true
}
