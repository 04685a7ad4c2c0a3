// Hello sends one message from a node to another.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/weftcomm/weft"
)

func main() {
	ctx := context.Background()
	server, client := must(weft.Open(weft.Config{})), must(weft.Open(weft.Config{}))
	defer server.Close()
	defer client.Close()

	listener := must(server.Listen("127.0.0.1:0"))
	out := must(client.Dial(ctx, listener.Addr().String()))
	in := must(listener.Accept(ctx))

	if err := out.Send(ctx, 7, weft.Bytes([]byte("hello"))); err != nil {
		log.Panic(err)
	}
	buf := make([]byte, 64)
	status := must(in.Recv(ctx, 7, weft.Bytes(buf)))
	fmt.Printf("%s, with tag %d\n", buf[:status.Len], status.Tag)
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}
