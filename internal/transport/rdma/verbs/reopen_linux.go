package verbs

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// candidate is a rail that is to take the place of one that has failed. It is a packet.Candidate.
type candidate struct {
	*qpRail
	joins *mover
}

// Reopen implements packet.Reopener. A device that has failed or been removed does not come back, since the keys
// that the peer has for regions were that device's.
func (r *qpRail) Reopen() (packet.Candidate, error) {
	d := r.device
	if !d.retainUnlessGone() {
		return nil, errors.New("the device has failed or been removed")
	}
	defer d.release()
	at, err := findAgain(d, r.node.Config, r.at)
	if err != nil {
		return nil, err
	}
	next, err := r.node.newRailOn(d, at, r.mailbox.waker)
	if err != nil {
		return nil, err
	}
	if next.queues.pool == nil && r.queues.pool != nil {
		next.Close()
		return nil, errors.New("the device now refuses a shared receive queue, on which the peer's window counts")
	}
	next.index, next.expectsTest = r.index, true
	return &candidate{next, r.mover}, nil
}

// findAgain returns an address as it is now. Its index, LID or MTU may have changed while its port was down.
func findAgain(d *device, cfg Config, old address) (address, error) {
	all, err := addressesOf(d.Info, cfg)
	for _, a := range all {
		if a.Port == old.Port && a.Kind == old.Kind && a.GID == old.GID {
			return a, nil
		}
	}
	if err == nil {
		err = fmt.Errorf("port %d lacks the address %v", old.Port, old.GID.Unmap())
	}
	return address{}, err
}

func (c *candidate) Token() []byte {
	text, _ := json.Marshal(c.end()) // This type always marshals.
	return text
}

func (c *candidate) Connect(token []byte) error {
	var theirs end
	if json.Unmarshal(token, &theirs) != nil {
		return errMalformedToken
	}
	return c.connect(theirs)
}

func (c *candidate) Test(data []byte, key packet.Key) {
	c.Send(data, key, false)
	c.Flush()
}

func (c *candidate) Tested() bool { return c.completed > 0 }

func (c *candidate) Adopt() { c.joins.addRail(c.qpRail) }
