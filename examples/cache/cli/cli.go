// Package cli is the command line of the cache example, which its twin on gRPC shares.
//
//	cache serve ADDRESS PEER...     serves until SIGTERM or SIGINT, and then stops gracefully
//	cache set KEY ADDRESS... <VALUE
//	cache get KEY ADDRESS... >VALUE
package cli

import (
	"context"
	"errors"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// Client uses the first of some servers that it can reach.
type Client interface {
	Get(ctx context.Context, key string) ([]byte, error)
	Set(ctx context.Context, key string, value []byte) error
	io.Closer
}

// Cache is one implementation.
type Cache struct {
	// Serve runs a server until the context ends, and then stops it gracefully.
	Serve func(ctx context.Context, address string, peers []string) error

	Dial func(addresses []string) (Client, error)
}

const timeout = 10 * time.Second

// Main runs the process's command line.
func (c Cache) Main() {
	if err := c.Run(os.Args[1:], os.Stdin, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// Run runs one command.
func (c Cache) Run(args []string, input io.Reader, output io.Writer) error {
	switch {
	case len(args) >= 2 && args[0] == "serve":
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
		defer stop()
		return c.Serve(ctx, args[1], args[2:])
	case len(args) >= 3 && args[0] == "set":
		value, err := io.ReadAll(input)
		if err != nil {
			return err
		}
		return c.call(args[2:], func(ctx context.Context, client Client) error { return client.Set(ctx, args[1], value) })
	case len(args) >= 3 && args[0] == "get":
		return c.call(args[2:], func(ctx context.Context, client Client) error {
			value, err := client.Get(ctx, args[1])
			if err == nil {
				_, err = output.Write(value)
			}
			return err
		})
	}
	return errors.New("usage: cache (serve ADDRESS PEER... | set KEY ADDRESS... | get KEY ADDRESS...)")
}

func (c Cache) call(addresses []string, use func(context.Context, Client) error) error {
	client, err := c.Dial(addresses)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return use(ctx, client)
}
