package wefttest_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/wefttest"
)

func ExampleCall() {
	shout := func(ctx context.Context, m weft.Message) {
		if err := m.Reply(ctx, weft.Bytes(bytes.ToUpper(m.Payload()))); err != nil {
			log.Print(err)
		}
	}
	reply, err := wefttest.Call(context.Background(), shout, nil, []byte("hello"))
	fmt.Println(string(reply), err)
	// Output: HELLO <nil>
}
