// Cache is the twin of examples/cache on stock gRPC, over TCP. It has the same commands, and is
// here to be compared with that one for its length and its speed.
package main

import (
	"context"
	"log"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/weftcomm/weft/examples/cache/cli"
	"github.com/weftcomm/weft/examples/grpc/cache/cachepb"
)

var cache = cli.Cache{Serve: serve, Dial: dial}

func main() { cache.Main() }

// maxMessage replaces gRPC's limit of 4 MiB.
const maxMessage = 1 << 30

var errNotFound = status.Error(codes.NotFound, "no such key")

type server struct {
	cachepb.UnimplementedCacheServer
	values sync.Map
	peers  []cachepb.CacheClient
}

func serve(ctx context.Context, address string, peers []string) error {
	s := new(server)
	for _, peer := range peers {
		conn, err := grpc.NewClient(peer, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return err
		}
		defer conn.Close()
		s.peers = append(s.peers, cachepb.NewCacheClient(conn))
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	rpc := grpc.NewServer(grpc.MaxRecvMsgSize(maxMessage))
	cachepb.RegisterCacheServer(rpc, s)
	context.AfterFunc(ctx, func() {
		time.AfterFunc(30*time.Second, rpc.Stop)
		rpc.GracefulStop()
	})
	return rpc.Serve(listener)
}

func (s *server) Get(_ context.Context, in *cachepb.Entry) (*cachepb.Entry, error) {
	value, ok := s.values.Load(in.GetKey())
	if !ok {
		return nil, errNotFound
	}
	return &cachepb.Entry{Value: value.([]byte)}, nil
}

// Set stores a value. One from a client is also copied to the peers, and a peer that is down misses it.
func (s *server) Set(ctx context.Context, in *cachepb.Entry) (*cachepb.Entry, error) {
	s.values.Store(in.GetKey(), in.GetValue())
	for i := 0; !in.GetIsCopy() && i < len(s.peers); i++ {
		if _, err := s.peers[i].Set(ctx, &cachepb.Entry{Key: in.GetKey(), Value: in.GetValue(), IsCopy: true}); err != nil {
			log.Print(err)
		}
	}
	return &cachepb.Entry{}, nil
}

type client struct {
	*grpc.ClientConn
	servers cachepb.CacheClient
}

func dial(addresses []string) (cli.Client, error) {
	var state resolver.State
	for _, address := range addresses {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address})
	}
	list := manual.NewBuilderWithScheme("cache")
	list.InitialState(state)
	conn, err := grpc.NewClient("cache:///", grpc.WithResolvers(list),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage), grpc.WaitForReady(true)))
	if err != nil {
		return nil, err
	}
	return &client{conn, cachepb.NewCacheClient(conn)}, nil
}

func (c *client) Get(ctx context.Context, key string) ([]byte, error) {
	reply, err := c.servers.Get(ctx, &cachepb.Entry{Key: key})
	return reply.GetValue(), err
}

func (c *client) Set(ctx context.Context, key string, value []byte) error {
	_, err := c.servers.Set(ctx, &cachepb.Entry{Key: key, Value: value})
	return err
}
