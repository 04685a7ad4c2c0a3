package handshake

import "github.com/weftcomm/weft/internal/wire"

// turns is the transport.TokenExchange of one attempt. The sides strictly alternate, so whichever of them
// fails, both know who sends next and neither is left with a record unread.
type turns struct {
	x      *exchange
	myTurn bool
	over   bool // A Failure has been received, or the connection has broken.
}

func (t *turns) SendToken(token []byte) error { return t.send(wire.Record{Token: token}) }

func (t *turns) send(r wire.Record) error {
	t.myTurn = false
	if err := t.x.write(r); err != nil {
		t.x.broken, t.over = err, true
		return err
	}
	return nil
}

func (t *turns) ReceiveToken() ([]byte, error) {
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
func (t *turns) conclude(err error) error {
	if err != nil {
		if !t.over && !t.myTurn {
			_, _ = t.ReceiveToken() // This side reports err, whatever the peer's reason is.
		}
		if !t.over {
			_ = t.send(failureRecord(err, false)) // A failure to send is recorded in x.broken.
		}
		return err
	}
	// The dialler confirms the attempt, and then the listener does.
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

// turn sends one empty record if speak is set, and otherwise receives one.
func (t *turns) turn(speak bool) error {
	if speak {
		return t.SendToken(nil)
	}
	_, err := t.ReceiveToken()
	return err
}
