package docs

import (
	"slices"
	"testing"

	"github.com/weftcomm/weft"
)

func TestCollectUsesEachPartAsItComes(t *testing.T) {
	ctx, node := bounded(t), must(weft.Open(weft.Config{}))
	defer node.Close()
	listener := must(node.Listen("127.0.0.1:0"))
	var senders, receivers []*weft.Endpoint
	for range 2 {
		senders = append(senders, must(node.Dial(ctx, listener.Addr().String())))
		receivers = append(receivers, must(listener.Accept(ctx)))
	}
	check(senders[1].Send(ctx, kindReply, weft.Bytes([]byte("early"))))
	var parts []string
	check(collect(ctx, node, receivers, func(part []byte) {
		parts = append(parts, string(part))
		check(senders[0].Send(ctx, kindReply, weft.Bytes([]byte("late"))))
	}))
	if want := []string{"early", "late"}; !slices.Equal(parts, want) {
		t.Errorf("got %q, want %q", parts, want)
	}
}
