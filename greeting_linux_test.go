package weft_test

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/ofi"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// unanswering is a listener's side of a set-up, changed so that the dialler's greeting gets no answer.
type unanswering struct {
	transport.TokenExchange
	r       *rig
	greeted func() // It is called when the dialler has what it needs to greet.
}

var queuePair = regexp.MustCompile(`"qp":\d+`)

// SendToken names a queue pair that does not exist, since over verbs the device answers by itself.
func (u unanswering) SendToken(token []byte) error {
	if u.r.path == "verbs" && queuePair.Match(token) {
		token = queuePair.ReplaceAll(token, []byte(`"qp":1000000`))
		defer u.greeted()
	}
	return u.TokenExchange.SendToken(token)
}

// ReceiveToken never lets libfabric be polled.
func (u unanswering) ReceiveToken() ([]byte, error) {
	token, err := u.TokenExchange.ReceiveToken()
	if u.r.path == "ofi" {
		u.greeted()
		<-u.r.ctx.Done()
		return nil, u.r.ctx.Err()
	}
	return token, err
}

func TestGreetingEndsWithTheDialsContext(t *testing.T) {
	provider, greets := map[string]transport.Provider{
		"verbs": verbs.Provider(verbs.Config{Rails: 1, Timeout: time.Minute}),
		"ofi":   ofi.Provider(time.Minute),
	}[chosenPath]
	if !greets {
		t.Skip("only verbs and libfabric greet")
	}
	r := newRig(t, chosenPath)
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	connected := make(chan error, 1)
	watched := provider
	watched.Connect = func(s transport.Setup) (transport.Link, error) {
		if !s.Dialled {
			s.Tokens = unanswering{s.Tokens, r, func() { time.AfterFunc(moment, cancel) }}
			return provider.Connect(s)
		}
		link, err := provider.Connect(s)
		connected <- err
		return link, err
	}
	listener, dialler := r.open(weft.Config{}), r.open(weft.Config{})
	listener.Replace(watched)
	dialler.Replace(watched)

	_, err := dialler.Dial(ctx, r.listen(listener).Addr().String())
	r.is(err, context.Canceled)
	// A greeting that ran to its own limit would say so.
	r.is(<-connected, context.Canceled)
}
