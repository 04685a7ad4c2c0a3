package handshake

import "github.com/weftcomm/weft/internal/wire"

// talk is the turns of one attempt. They strictly alternate, so whichever side
// fails, both know who speaks next and neither is left with a record unread.
type talk struct {
	x      *exchange
	myTurn bool
	over   bool // a Failure has passed
}

func (t *talk) SendToken(token []byte) error { return t.say(wire.Record{Token: token}) }

func (t *talk) say(r wire.Record) error {
	t.myTurn = false
	if err := t.x.write(r); err != nil {
		t.x.broken, t.over = err, true
		return err
	}
	return nil
}

func (t *talk) ReceiveToken() ([]byte, error) {
	t.myTurn = true
	r, err := t.x.read()
	switch {
	case err != nil:
		t.x.broken, t.over = err, true
		return nil, err
	case r.Failure != "":
		t.over = true
		return nil, peerFailure(r)
	}
	return r.Token, nil
}

// conclude ends an attempt whose Connect returned err on this side, and
// returns the outcome for both.
func (t *talk) conclude(err error) error {
	if err != nil {
		if !t.over && !t.myTurn {
			_, _ = t.ReceiveToken() // err is this side's reason, whatever the peer's is
		}
		if !t.over {
			_ = t.say(failureRecord(err, false)) // recorded in x.broken
		}
		return err
	}
	// The dialler gives its verdict, and the listener has the last word.
	listenerSpeaks := func() error { return t.turn(!t.x.dialled) }
	if t.myTurn != t.x.dialled {
		if err := listenerSpeaks(); err != nil {
			return err
		}
	}
	if err := t.turn(t.x.dialled); err != nil {
		return err
	}
	if !t.x.admitted() {
		return t.x.broken
	}
	return listenerSpeaks()
}

// turn passes one empty record.
func (t *talk) turn(speak bool) error {
	if speak {
		return t.SendToken(nil)
	}
	_, err := t.ReceiveToken()
	return err
}
