package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/cachetest"
)

func TestMain(m *testing.M) {
	cachetest.Serve(cache)
	m.Run()
}

func TestValuesReachEveryServer(t *testing.T) {
	c := cachetest.Start(t, cache)
	c.CheckCommands()
	if _, err := c.Dial(c.Addresses...).Get(c.Ctx, "absent"); !errors.Is(err, errNotFound) {
		t.Errorf("a key that was never set gave %v", err)
	}
}

// traffic is callers that each set a value and get it back, again and again.
type traffic struct {
	rounds  atomic.Int64
	over    atomic.Bool
	callers errgroup.Group
}

// startTraffic has the callers share a client of each list of servers. An error ends the traffic unless it is excused.
func startTraffic(c *cachetest.Cluster, excused func(error) bool, lists ...[]string) *traffic {
	x := new(traffic)
	for i, addresses := range lists {
		client := c.Dial(addresses...)
		for _, size := range []int{100, 101, 5000, 200_000} {
			x.callers.Go(func() error {
				defer x.over.Store(true)
				for round, failures := 0, 0; !x.over.Load(); round++ {
					key, value := fmt.Sprint(i, size, failures), cachetest.Value(round, size)
					var got []byte
					err := client.Set(c.Ctx, key, value)
					if err == nil {
						got, err = client.Get(c.Ctx, key)
					}
					switch {
					case err != nil && !excused(err):
						return err
					case err != nil:
						failures++ // A set that is in doubt may still land, so its key is not used again.
					case !bytes.Equal(got, value):
						return fmt.Errorf("round %d of %d bytes got another value", round, size)
					}
					x.rounds.Add(1)
				}
				return nil
			})
		}
	}
	return x
}

// goOn waits for some more rounds.
func (x *traffic) goOn() {
	for enough := x.rounds.Load() + 200; x.rounds.Load() < enough && !x.over.Load(); {
		time.Sleep(time.Millisecond)
	}
}

func (x *traffic) stop() error {
	x.over.Store(true)
	return x.callers.Wait()
}

func TestGracefulStopFailsNoCall(t *testing.T) {
	c := cachetest.Start(t, cache)
	x := startTraffic(c, func(error) bool { return false }, c.Addresses, c.Addresses[1:], c.Addresses[2:])
	for _, server := range c.Servers[:2] {
		x.goOn()
		server.Signal(syscall.SIGTERM)
		if status := server.Wait(); status != 0 {
			t.Errorf("a server stopped with the status %d", status)
		}
	}
	x.goOn()
	c.OK(x.stop())
}

func TestKilledServerFailsOnlyCallsInDoubtAndComesBack(t *testing.T) {
	c := cachetest.Start(t, cache)
	loyal := c.Dial(c.Addresses[0])
	var failures atomic.Int32
	x := startTraffic(c, func(err error) bool {
		return errors.Is(err, weft.ErrPeerLost) && errors.Is(err, weft.ErrMayHaveTakenEffect) && failures.Add(1) <= 4
	}, c.Addresses, c.Addresses[2:])
	x.goOn()
	c.Servers[0].Signal(syscall.SIGKILL)
	c.Servers[0].Wait()
	x.goOn()
	c.OK(x.stop())

	c.Restart(0)
	c.AwaitReplication()
	c.OK(c.Dial(c.Addresses[1]).Set(c.Ctx, "later", []byte("value")))
	if got, err := loyal.Get(c.Ctx, "later"); err != nil || string(got) != "value" {
		t.Errorf("the restarted server gave %q and %v", got, err)
	}
}

func TestDeadlineEndsASetThatWaitsForAStoppedPeer(t *testing.T) {
	c := cachetest.Start(t, cache)
	client := c.Dial(c.Addresses[0])
	c.OK(client.Set(c.Ctx, "early", []byte("value")))
	c.Servers[1].Stop()
	ctx, cancel := context.WithTimeout(c.Ctx, 100*time.Millisecond)
	defer cancel()
	if err := client.Set(ctx, "late", cachetest.Value(0, 8<<20)); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the set gave %v", err)
	}
	_, err := client.Get(c.Ctx, "early")
	c.OK(err)
}
