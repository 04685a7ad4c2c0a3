package pmi

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"testing"
)

func TestABarrierPassesOverTheReplyToARequestThatWasGivenUp(t *testing.T) {
	socket, launcher := net.Pipe()
	defer launcher.Close()
	c := NewClient(socket)
	defer c.Close()
	brief, cancel := context.WithCancel(t.Context())
	defer cancel()
	givenUp := make(chan struct{})
	go func() {
		requests := bufio.NewScanner(launcher)
		requests.Scan()
		requests.Scan()
		cancel()
		<-givenUp
		_, _ = io.WriteString(launcher, "cmd=publish_result rc=0\ncmd=barrier_out\n")
		requests.Scan()
		_, _ = io.WriteString(launcher, "cmd=finalize_ack\n")
	}()
	if err := errors.Join(c.EnterBarrier(brief), c.Publish(brief, "name", "1")); !errors.Is(err, context.Canceled) {
		t.Errorf("the request gave %v", err)
	}
	close(givenUp)
	if err := errors.Join(c.AwaitBarrier(t.Context()), c.Finalize(t.Context())); err != nil {
		t.Error(err)
	}
}
