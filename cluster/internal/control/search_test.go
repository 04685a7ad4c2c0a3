package control

import (
	"bytes"
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/peer"
)

// A scriptedNode acts as the address that is dialled says.
type scriptedNode struct {
	peer.Node
	change time.Time // When the job with other credentials leaves its port.
}

func (n scriptedNode) Dial(ctx context.Context, address string) (peer.Conn, error) {
	before := time.Now().Before(n.change)
	switch {
	case address == "silent":
		<-ctx.Done()
		return nil, ctx.Err()
	case address == "refuses", before && (address == "refuses, then ours" || address == "refuses, then vacant"):
		return nil, weft.ErrCredentials
	case address == "ours", address == "refuses, then ours":
		return greeting{banner: bytes.NewReader(record{Kind: kindBanner}.encode())}, nil
	}
	return nil, syscall.ECONNREFUSED
}

// A greeting is a connection on which a banner arrives.
type greeting struct {
	peer.Conn
	banner *bytes.Reader
}

func (g greeting) Read(p []byte) (int, error) { return g.banner.Read(p) }
func (g greeting) Abort()                     {}

func TestASearchAfterARefusalOfCredentials(t *testing.T) {
	const timeout = 2 * time.Minute
	for _, c := range []struct {
		guessed bool
		targets []string
		want    error
		within  time.Duration
	}{
		{false, []string{"refuses, then ours"}, weft.ErrCredentials, 0},
		{false, []string{"refuses, then ours", "vacant"}, nil, 11 * time.Second},
		{false, []string{"refuses, then vacant", "vacant"}, weft.ErrCredentials, timeout},
		{true, []string{"refuses", "refuses"}, weft.ErrCredentials, 0},
		{true, []string{"vacant", "refuses", "silent"}, weft.ErrCredentials, 5 * time.Second},
		{true, []string{"refuses", "silent", "silent", "silent", "ours"}, nil, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			began := time.Now()
			jn := &joiner{Config: Config{Guessed: c.guessed}, controlNode: scriptedNode{change: began.Add(10 * time.Second)}}
			for _, address := range c.targets {
				jn.Targets = append(jn.Targets, Target{Address: address})
			}
			_, _, err := jn.search(ctx)
			if took := time.Since(began); !errors.Is(err, c.want) || errors.Is(err, context.Canceled) || took > c.within {
				t.Errorf("%q gave %v after %v, want %v within %v", c.targets, err, took, c.want, c.within)
			}
		})
	}
}
