// Workers shares a job among processes. It starts three copies of itself, sends
// each a block of bytes, and takes their checksums in whatever order they come.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"os/exec"
	"time"

	"github.com/weftcomm/weft"
)

const (
	workers = 3

	// A worker finds the coordinator's address here.
	addressVariable = "COORDINATOR"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	if address := os.Getenv(addressVariable); address != "" {
		return errors.Join(work(ctx, node, address), node.Close())
	}
	return errors.Join(coordinate(ctx, node), node.Close())
}

func coordinate(ctx context.Context, node *weft.Node) error {
	listener, err := node.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	var sends [workers]weft.Request
	var children [workers]*exec.Cmd
	for job := range workers {
		child := exec.CommandContext(ctx, os.Args[0])
		child.Env, child.Stderr = append(os.Environ(), addressVariable+"="+listener.Addr().String()), os.Stderr
		if err := child.Start(); err != nil {
			return err
		}
		children[job] = child
		ep, err := listener.Accept(ctx)
		if err != nil {
			return err
		}
		// The tag is the job's number, and comes back with its answer.
		block := bytes.Repeat([]byte{byte(job)}, (job+1)<<20)
		if err := ep.StartSend(&sends[job], weft.Tag(job), weft.Bytes(block)); err != nil {
			return err
		}
	}

	sums := map[weft.Tag]uint32{}
	for answer := make([]byte, 4); len(sums) < workers; {
		status, err := node.Recv(ctx, weft.Match{Ignore: weft.AllBits}, weft.Bytes(answer))
		if err != nil {
			return err
		}
		sums[status.Tag] = binary.BigEndian.Uint32(answer)
	}
	for job, child := range children {
		if _, err := sends[job].Wait(ctx); err != nil {
			return err
		}
		if err := child.Wait(); err != nil {
			return err
		}
		fmt.Printf("job %d: %08x\n", job, sums[weft.Tag(job)])
	}
	return nil
}

func work(ctx context.Context, node *weft.Node, address string) error {
	ep, err := node.Dial(ctx, address)
	if err != nil {
		return err
	}
	// A probe gives the size, so the buffer can be made to fit.
	status, err := ep.Probe(ctx, weft.Match{Ignore: weft.AllBits})
	if err != nil {
		return err
	}
	block := make([]byte, status.Len)
	if _, err := ep.Recv(ctx, status.Tag, weft.Bytes(block)); err != nil {
		return err
	}
	return ep.Send(ctx, status.Tag, weft.Bytes(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(block))))
}
