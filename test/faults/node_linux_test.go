package faults

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/weftcomm/weft"
)

// trafficNode is a node that holds conversations. It takes the traffic that is for the
// whole node, and passes it to the conversation that it belongs to.
type trafficNode struct {
	*weft.Node
	conversations sync.Map // by endpoint

	// gate holds up the senders of every conversation while it is locked.
	gate sync.RWMutex
}

const (
	activeID = 7

	// anyPeerReceives outnumbers the peers that a test stalls at once, each of
	// which may hold one receive with a message half sent.
	anyPeerReceives = 8
)

const secret = "every node of these tests has it"

func openTrafficNode(peerTimeout time.Duration, encrypt bool) (*trafficNode, error) {
	node, err := weft.Open(weft.Config{
		Transports: []string{"shm", "tcp"}, Secret: secret, Cleartext: !encrypt, PeerTimeout: peerTimeout,
		Stripes: 4, // Between real hosts, the largest of these messages would have them by default.

		// A wait that only one of these would end counts as a hang.
		HandshakeTimeout: time.Hour, CloseTimeout: time.Hour,
	})
	if err != nil {
		return nil, err
	}
	p := &trafficNode{Node: node}
	go p.receiveFromAny()
	return p, node.Handle(activeID, func(_ context.Context, m weft.Message) {
		if c := p.conversationOf(m.Peer); c != nil && len(m.Header()) == 8 {
			c.takeActive(binary.LittleEndian.Uint64(m.Header()), m)
		}
	})
}

func (p *trafficNode) conversationOf(ep *weft.Endpoint) *conversation {
	found, _ := p.conversations.Load(ep)
	c, _ := found.(*conversation)
	return c
}

// receiveFromAny keeps receives posted that all peers share, until the node closes.
func (p *trafficNode) receiveFromAny() {
	var (
		requests [anyPeerReceives]*weft.Request
		buffers  [anyPeerReceives]guarded
		places   [anyPeerReceives]uint64 // in the order of posting
		posted   uint64
	)
	post := func(i int) {
		posted++
		requests[i], places[i] = new(weft.Request), posted
		buf := weft.Bytes(buffers[i].lend(maxPiece))
		if err := p.StartRecv(requests[i], weft.Match{Tag: tagAnyPeer, Ignore: stepBits}, buf); err != nil {
			panic(err)
		}
	}
	for i := range requests {
		post(i)
	}
	for {
		i, err := weft.WaitAny(background, requests[:]...)
		if err != nil {
			panic(err)
		}
		st, err := requests[i].Wait(background)
		buffers[i].check()
		if st.Peer == nil {
			if errors.Is(err, net.ErrClosed) {
				return
			}
			panic("a receive from any peer ended with no message: " + err.Error())
		}
		if c := p.conversationOf(st.Peer); c != nil && err != nil {
			c.note(err)
		} else if c != nil {
			c.takeAnyPeer(places[i], uint64(st.Tag&stepBits), buffers[i].lent[:st.Len])
		}
		post(i)
	}
}
