// Cache is a replicated cache. Each server copies the values that it is given to the others, and a
// client turns to the next server when one stops. Package cli has the commands. The same program on
// gRPC is in examples/grpc/cache.
package main

import (
	"context"
	"errors"
	"log"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/examples/cache/cli"
)

var cache = cli.Cache{Serve: serve, Dial: dial}

func main() { cache.Main() }

// The handlers' ids. The header of each call is the key.
const getID, setID, copyID = 0, 1, 2

var errNotFound = &weft.CallError{Code: 1, Message: "no such key"}

type server struct {
	values sync.Map
	peers  []*weft.Client
}

func serve(ctx context.Context, address string, peers []string) error {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	s := new(server)
	for _, peer := range peers {
		client, err := node.NewClient(weft.ClientConfig{FailFast: true}, peer)
		if err != nil {
			return err
		}
		s.peers = append(s.peers, client)
	}
	err = errors.Join(node.Serve(getID, 0, s.get), node.Serve(setID, 0, s.set), node.Serve(copyID, 0, s.set))
	if err != nil {
		return err
	}
	if _, err := node.Listen(address); err != nil {
		return err
	}
	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return node.Shutdown(ctx)
}

func (s *server) get(ctx context.Context, in *weft.Incoming) error {
	value, ok := s.values.Load(string(in.Header))
	if !ok {
		return errNotFound
	}
	return in.Reply(ctx, weft.Bytes(value.([]byte)))
}

// set stores a value. One from a client is also copied to the peers, and a peer that is down misses it.
func (s *server) set(ctx context.Context, in *weft.Incoming) error {
	value, err := in.Payload(ctx)
	if err != nil {
		return err
	}
	s.values.Store(string(in.Header), value)
	for i := 0; in.ID == setID && i < len(s.peers); i++ {
		if _, err := s.peers[i].CallAlloc(ctx, copyID, in.Header, weft.Bytes(value)); err != nil {
			log.Print(err)
		}
	}
	return in.Reply(ctx, weft.Buffer{})
}

type client struct {
	*weft.Node
	servers *weft.Client
}

func dial(addresses []string) (cli.Client, error) {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return nil, err
	}
	servers, err := node.NewClient(weft.ClientConfig{}, addresses...)
	if err != nil {
		return nil, errors.Join(err, node.Close())
	}
	return &client{node, servers}, nil
}

func (c *client) Get(ctx context.Context, key string) ([]byte, error) {
	reply, err := c.servers.CallAlloc(ctx, getID, []byte(key), weft.Buffer{})
	return reply.Payload, err
}

func (c *client) Set(ctx context.Context, key string, value []byte) error {
	_, err := c.servers.CallAlloc(ctx, setID, []byte(key), weft.Bytes(value))
	return err
}
