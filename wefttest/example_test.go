package wefttest_test

import (
	"bytes"
	"context"
	"fmt"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/wefttest"
)

func ExampleCall() {
	shout := func(ctx context.Context, in *weft.Incoming) error {
		return in.Reply(ctx, weft.Bytes(bytes.ToUpper(in.Header)))
	}
	reply, err := wefttest.Call(context.Background(), shout, []byte("hello"), nil)
	fmt.Println(string(reply.Payload), err)
	// Output: HELLO <nil>
}
