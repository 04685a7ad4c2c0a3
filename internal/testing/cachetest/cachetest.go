// Package cachetest runs the cache example, or its twin on gRPC, as three real processes.
package cachetest

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/examples/cache/cli"
	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const role = "cache"

// Serve runs a server and exits, if this process is one of a Cluster. Call it first in TestMain.
func Serve(cache cli.Cache) {
	testproc.Serve(map[string]func([]string) error{role: func(args []string) error { return cache.Run(args, nil, nil) }})
}

// Cluster is three servers. Its methods end the test at the first failure.
type Cluster struct {
	Addresses []string
	Servers   [3]*testproc.Child
	Ctx       context.Context // It bounds the whole test.

	tb    testing.TB
	cache cli.Cache
}

// Start returns when each server replicates to the others.
func Start(tb testing.TB, cache cli.Cache) *Cluster {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), testproc.Patience)
	tb.Cleanup(cancel)
	c := &Cluster{tb: tb, cache: cache, Ctx: ctx}
	// A server restarts at its address, so the ports are below those that the kernel gives to other sockets.
	for port := 10_000 + rand.N(20_000); len(c.Addresses) < len(c.Servers) && port < 32_000; port++ {
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			c.Addresses = append(c.Addresses, l.Addr().String())
			c.OK(l.Close())
		}
	}
	for i := range c.Servers {
		c.Restart(i)
	}
	c.AwaitReplication()
	return c
}

// OK requires that err is nil.
func (c *Cluster) OK(err error) {
	c.tb.Helper()
	if err != nil {
		c.tb.Fatal(err)
	}
}

// Restart starts a server, which is not running.
func (c *Cluster) Restart(i int) {
	args := slices.Concat([]string{"serve"}, c.Addresses[i:], c.Addresses[:i])
	c.Servers[i] = testproc.Start(c.tb, testproc.Spec{Role: role, Args: args})
}

// Dial returns a client of these servers, which is closed when the test ends.
func (c *Cluster) Dial(addresses ...string) cli.Client {
	client, err := c.cache.Dial(addresses)
	c.OK(err)
	c.tb.Cleanup(func() { _ = client.Close() })
	return client
}

// AwaitReplication returns when a value that any server is given reaches the others.
func (c *Cluster) AwaitReplication() {
	c.tb.Helper()
	var clients []cli.Client
	for _, address := range c.Addresses {
		client, err := c.cache.Dial([]string{address})
		c.OK(err)
		defer client.Close()
		_, _ = client.Get(c.Ctx, "") // It waits for the server.
		clients = append(clients, client)
	}
	for _, from := range clients {
		key := fmt.Sprint("probe ", rand.Uint64())
		lacks := func(client cli.Client) bool {
			_, err := client.Get(c.Ctx, key)
			return err != nil
		}
		for range retry.Attempts(c.Ctx, 50*time.Millisecond, time.Second) {
			c.OK(from.Set(c.Ctx, key, nil))
			if !slices.ContainsFunc(clients, lacks) {
				break
			}
		}
	}
	c.OK(c.Ctx.Err())
}

// Value returns bytes that follow from the arguments.
func Value(id, size int) []byte {
	value := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(id), byte(id >> 8), byte(id >> 16)}).Read(value) // It never fails.
	return value
}

// CheckCommands sets values of 100 B to 8 MiB at one server, and gets them from each, by the command line.
func (c *Cluster) CheckCommands() {
	c.tb.Helper()
	for id, size := range []int{100, 64 << 10, 1 << 20, 8 << 20} {
		key, value := fmt.Sprint("size ", size), Value(id, size)
		c.OK(c.cache.Run([]string{"set", key, c.Addresses[id%len(c.Addresses)]}, bytes.NewReader(value), nil))
		for _, address := range c.Addresses {
			var got bytes.Buffer
			c.OK(c.cache.Run([]string{"get", key, address}, nil, &got))
			if !bytes.Equal(got.Bytes(), value) {
				c.tb.Fatalf("%s gave %d bytes for a value of %d, or other ones", address, got.Len(), size)
			}
		}
	}
	err := c.cache.Run([]string{"get", "absent", c.Addresses[0]}, nil, nil)
	if !strings.Contains(fmt.Sprint(err), "no such key") {
		c.tb.Fatalf("a key that was never set gave %v", err)
	}
}
