// Blocks serves a file in blocks. A client asks for one with a small message, and
// reads it out of the server's memory with a get. This program starts a second
// process as its client, which prints the file's SHA-256.
//
//	go run ./examples/blocks FILE
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/weftcomm/weft"
)

// The client finds the server's address here.
const addressVariable = "BLOCKS_SERVER"

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	if address := os.Getenv(addressVariable); address != "" {
		return printSum(ctx, node, address)
	}

	if len(os.Args) != 2 {
		return errors.New("usage: blocks FILE")
	}
	s, err := newServer(node, os.Args[1])
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	child := exec.CommandContext(ctx, os.Args[0])
	child.Env = append(os.Environ(), addressVariable+"="+s.listener.Addr().String())
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	exited := make(chan error, 1)
	go func() {
		exited <- child.Run()
		stop()
	}()
	return errors.Join(s.serve(ctx), <-exited)
}

func printSum(ctx context.Context, node *weft.Node, address string) error {
	c, err := dial(ctx, node, address)
	if err != nil {
		return err
	}
	sum, buf := sha256.New(), make([]byte, blockSize)
	blocks := (c.size + blockSize - 1) / blockSize
	for block := range blocks {
		n, err := c.read(ctx, block, buf)
		if err != nil {
			return err
		}
		sum.Write(buf[:n])
	}
	fmt.Printf("%d bytes in %d blocks, SHA-256 %x\n", c.size, blocks, sum.Sum(nil))
	return nil
}
