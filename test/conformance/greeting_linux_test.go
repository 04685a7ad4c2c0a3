package conformance

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/providers"
)

// unanswering is a listener's side of a set-up, changed so that the dialler's greeting gets no answer.
type unanswering struct {
	transport.TokenExchange
	r       *rig.Rig
	greeted func() // It is called when the dialler has what it needs to greet.
}

var queuePair = regexp.MustCompile(`"qp":\d+`)

// SendToken names a queue pair that does not exist, since over verbs the device answers by itself.
func (u unanswering) SendToken(token []byte) error {
	if u.r.Path == "verbs" && queuePair.Match(token) {
		token = queuePair.ReplaceAll(token, []byte(`"qp":1000000`))
		defer u.greeted()
	}
	return u.TokenExchange.SendToken(token)
}

// ReceiveToken never lets libfabric be polled.
func (u unanswering) ReceiveToken() ([]byte, error) {
	token, err := u.TokenExchange.ReceiveToken()
	if u.r.Path == "ofi" {
		u.greeted()
		<-u.r.Ctx.Done()
		return nil, u.r.Ctx.Err()
	}
	return token, err
}

func TestGreetingEndsWithTheDialsContext(t *testing.T) {
	if rig.ChosenPath != "verbs" && rig.ChosenPath != "ofi" {
		t.Skip("only verbs and libfabric greet")
	}
	r := rig.New(t, rig.ChosenPath)
	ctx, cancel := context.WithCancel(r.Ctx)
	defer cancel()
	connected := make(chan error, 1)
	t.Cleanup(rig.WrapTransport(r.Path, func(_ providers.Config, p transport.Provider) transport.Provider {
		connect := p.Connect
		p.Connect = func(s transport.Setup) (transport.Link, error) {
			if !s.Dialled {
				s.Tokens = unanswering{s.Tokens, r, func() { time.AfterFunc(rig.Moment, cancel) }}
				return connect(s)
			}
			link, err := connect(s)
			connected <- err
			return link, err
		}
		return p
	}))
	cfg := weft.Config{Rails: 1, RailTimeout: time.Minute}
	listener, dialler := r.Open(cfg), r.Open(cfg)

	_, err := dialler.Dial(ctx, r.Listen(listener).Addr().String())
	r.Is(err, context.Canceled)
	// A greeting that ran to its own limit would say so.
	r.Is(<-connected, context.Canceled)
}
