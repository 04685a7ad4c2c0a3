package faults

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const peerRole = "peer"

// script is what a second process does. It prints its address, or an empty line if
// it dials, and then holds conversations, one at a time, until it is killed. It
// dials on its cue. It prints saidConnected before each, and a report after.
type script struct {
	trafficMode
	PeerTimeout time.Duration
	Encrypt     bool
	Listens     bool
	Address     string

	// Closes has it close on its cue, with traffic under way. It prints saidClosing
	// and saidClosed around that.
	Closes bool

	// Corruption, if set, is how it spoils its shared memory on its cue.
	Corruption string
}

const (
	saidConnected = "connected"
	saidClosing   = "closing"
	saidClosed    = "closed"
)

// report is how a conversation ended for the second process.
type report struct {
	Errors string    // It is empty if the conversation finished.
	Lost   bool      // It says that every error was ErrPeerLost.
	At     time.Time // It is the time of the last error.
}

func playPeer(args []string) error {
	var s script
	if err := json.Unmarshal([]byte(args[0]), &s); err != nil {
		return err
	}
	noise() // It is generated now, so that no timed step pays for that.
	p, err := openTrafficNode(s.PeerTimeout, s.Encrypt)
	if err != nil {
		return err
	}
	connect := func() (*weft.Endpoint, error) {
		testproc.AwaitCue()
		return p.Dial(background, s.Address)
	}
	address := ""
	if s.Listens {
		l, err := p.Listen(s.Address)
		if err != nil {
			return err
		}
		address, connect = l.Addr().String(), func() (*weft.Endpoint, error) { return l.Accept(background) }
	}
	for fmt.Println(address); ; s.Seed++ {
		ep, err := connect()
		if err != nil {
			return err
		}
		fmt.Println(saidConnected)
		if err := s.play(p.converse(ep, s.trafficMode)); err != nil {
			return err
		}
	}
}

func (s script) play(c *conversation) error {
	if s.Closes {
		testproc.AwaitCue()
		fmt.Println(saidClosing)
		if err := c.ep.Close(); err != nil {
			return err
		}
		fmt.Println(saidClosed)
	}
	if s.Corruption != "" {
		testproc.AwaitCue()
		corrupt(s.Corruption, s.Seed)
	}
	<-c.done
	c.release()
	var r report
	if errs, at := c.outcome(); len(errs) > 0 {
		r = report{errors.Join(errs...).Error(), unexpected(errs, weft.ErrPeerLost) == nil, at}
	}
	text, err := json.Marshal(r)
	fmt.Println(string(text))
	return err
}

// unexpected joins the errors that are none of those allowed.
func unexpected(errs []error, allowed ...error) error {
	return errors.Join(slices.DeleteFunc(slices.Clone(errs), func(err error) bool {
		return slices.ContainsFunc(allowed, func(target error) bool { return errors.Is(err, target) })
	})...)
}
