// Grpc runs gRPC over Weft. Only the listener and the dialer are not stock. It
// is a module of its own, so that Weft does not depend on gRPC.
package main

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weftcomm/weft"
)

func main() {
	serverNode, clientNode := must(weft.Open(weft.Config{})), must(weft.Open(weft.Config{}))
	defer serverNode.Close()
	defer clientNode.Close()

	listener := must(serverNode.Listen("127.0.0.1:0"))
	server, service := grpc.NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, service)
	defer server.Stop()
	go func() {
		if err := server.Serve(listener.Net()); err != nil {
			log.Panic(err)
		}
	}()

	conn := must(grpc.NewClient("passthrough:///"+listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return clientNode.DialContext(ctx, "tcp", address)
		})))
	defer conn.Close()

	ctx, client := context.Background(), healthpb.NewHealthClient(conn)
	fmt.Println("call:", must(client.Check(ctx, &healthpb.HealthCheckRequest{})).GetStatus())
	changes := must(client.Watch(ctx, &healthpb.HealthCheckRequest{}))
	fmt.Println("stream:", must(changes.Recv()).GetStatus())
	service.Shutdown()
	fmt.Println("stream:", must(changes.Recv()).GetStatus())
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}
