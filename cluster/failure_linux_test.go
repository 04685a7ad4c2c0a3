package cluster_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

var trials = flag.Int("trials", 4, "how many jobs TestARankThatFollowsAKilledOneIsNotBlamed runs for each script")

func init() { roles["actor"] = actorRole }

// actorRole joins a job, connects to rank 2, and says so. It then does what each of its further
// arguments says, and prints the outcome of each call that can wait.
func actorRole(args []string) error {
	ctx := context.Background()
	j, err := joinAs(ctx, args)
	if err != nil {
		return err
	}
	s, err := j.Allocate(ctx, 8)
	var ep *weft.Endpoint
	if err == nil && j.Rank() != 2 {
		ep, err = j.Endpoint(ctx, 2)
	}
	err = errors.Join(err, j.Barrier(ctx))
	if err != nil {
		return err
	}
	fmt.Println("ready")
	report := func(err error) {
		var ranks []int
		e, blamed := errors.AsType[*cluster.RankError](err)
		if blamed {
			ranks = e.Ranks
		}
		fmt.Println(ranks, err)
	}
	for _, action := range args[3:] {
		switch action {
		case "pause":
			testproc.AwaitCue()
		case "receive":
			_, _ = ep.Recv(ctx, 1, weft.Buffer{})
		case "put":
			remote, err := s.Remote(ctx, 2)
			for err == nil {
				err = errors.Join(remote.Put(ctx, 4, weft.Bytes(make([]byte, 4))), remote.Flush(ctx))
				time.Sleep(time.Millisecond)
			}
		case "dial-all":
			for rank := 2; rank < j.Size(); rank++ {
				_, _ = j.Endpoint(ctx, rank) // The test needs only most of them.
			}
			fmt.Println("linked")
		case "abort":
			j.Abort()
		case "close":
			_ = j.Close()
		case "barrier":
			report(j.Barrier(ctx))
		case "brief-barrier":
			brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			report(j.Barrier(brief))
			cancel()
		case "broadcast":
			report(j.Broadcast(ctx, 0, weft.Buffer{}))
		case "dial-1":
			_, err = j.Endpoint(ctx, 1)
			report(err)
		case "wait":
			_, err = s.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
			report(err)
		}
	}
	return nil
}

// startActors runs a job with a rank for each script. A rank exits at the end of its own.
func startActors(t *testing.T, scripts ...string) []*testproc.Child {
	t.Helper()
	ranks, address := make([]*testproc.Child, len(scripts)), "127.0.0.1:0"
	for rank, script := range scripts {
		args := append([]string{address, strconv.Itoa(rank), strconv.Itoa(len(scripts))}, strings.Fields(script)...)
		ranks[rank] = testproc.Start(t, testproc.Spec{Role: "actor", Args: args})
		if rank == 0 {
			address = ranks[0].Line()
		}
	}
	for _, c := range ranks {
		c.Line()
	}
	return ranks
}

func names(t *testing.T, c *testproc.Child, rank int) {
	t.Helper()
	got := c.Line()
	if !strings.HasPrefix(got, fmt.Sprintf("[%d] ", rank)) {
		t.Errorf("rank %d failed first, and another got %s", rank, got)
	}
}

// Rank 2 is killed, and rank 0 or 1 leaves as soon as an operation on that fails.
func TestARankThatFollowsAKilledOneIsNotBlamed(t *testing.T) {
	for _, follower := range []string{"receive abort", "receive close", "receive", "put"} {
		for trial := range *trials {
			scripts := []string{"wait", "wait", "pause", "barrier"}
			scripts[trial%2] = follower
			ranks := startActors(t, scripts...)
			ranks[2].Signal(syscall.SIGKILL)
			names(t, ranks[3], 2)
			names(t, ranks[1-trial%2], 2)
		}
	}
}

// The broadcast would go from rank 0 to 4, from there to 6, and from there to 7.
func TestARankIsNamedAfterRankZeroHasClosed(t *testing.T) {
	t.Parallel()
	const other = "pause broadcast"
	ranks := startActors(t, "broadcast close", "wait", other, other, "pause", other, other, other)
	ranks[0].Wait()
	ranks[4].Signal(syscall.SIGKILL)
	ranks[7].Cue()
	ranks[6].Cue()
	for _, rank := range []int{1, 6, 7} {
		names(t, ranks[rank], 4)
	}
}

// No collective call needs rank 2, and the others would wait for its signal for ever. Rank 1 is no loss.
func TestAWaitEndsOnALossAfterRankZeroHasClosed(t *testing.T) {
	t.Parallel()
	ranks := startActors(t, "close", "close", "pause", "wait", "wait")
	ranks[0].Wait()
	ranks[1].Wait()
	ranks[2].Signal(syscall.SIGKILL)
	names(t, ranks[3], 2)
	names(t, ranks[4], 2)
}

func TestAStoppedRankZeroIsNamedByAll(t *testing.T) {
	t.Parallel()
	ranks := startActors(t, "pause barrier", "wait", "pause barrier", "pause brief-barrier")
	ranks[0].Stop()
	for _, c := range ranks {
		c.Cue()
	}
	for _, c := range ranks[1:] {
		names(t, c, 0)
	}
	ranks[0].Signal(syscall.SIGCONT)
	names(t, ranks[0], 0)
}

// The handshake's first records are large. A rank whose host drops them must not pass for a stopped one.
func TestARankBehindABlackHoleIsNotWaitedFor(t *testing.T) {
	t.Parallel()
	for dropper := range 2 {
		hosts := []*testproc.Host{testproc.NewHost(t), testproc.NewHost(t)}
		hosts[0].Join(hosts[1], "cable", "10.1.0.1", "10.1.0.2")
		var ranks []*testproc.Child
		for rank, script := range [][]string{{"pause", "dial-1"}, {"pause"}, {"pause"}} {
			host := hosts[rank%2]
			host.Run("ip link set dev lo up")
			ranks = append(ranks, host.Start(t, testproc.Spec{
				Role: "actor", Args: append([]string{"10.1.0.1:7000", strconv.Itoa(rank), "3"}, script...),
				Env: []string{"WEFT_SECRET=" + testSecret, "WEFT_HANDSHAKE_TIMEOUT=1s"},
			}))
		}
		ranks[0].Line()
		for _, c := range ranks {
			c.Line()
		}
		hosts[dropper].Run("nft add table inet t ; add chain inet t c { type filter hook input priority 0 ; } ; " +
			"add rule inet t c meta length > 600 drop")
		ranks[0].Cue()
		got := ranks[0].Line()
		if !strings.HasPrefix(got, "[1] ") || !strings.Contains(got, "MTU") {
			t.Errorf("host %d drops large packets, and rank 0 got %s", dropper, got)
		}
	}
}

// Each report to the stopped rank 0 could take 0.8 s, which would make 13 s in all.
func TestARankThatHasLostManyPeersWaitsOnceForAStoppedRankZero(t *testing.T) {
	t.Parallel()
	ranks := startActors(t, append([]string{"pause", "dial-all pause abort"}, slices.Repeat([]string{"pause"}, 16)...)...)
	ranks[1].Line()
	ranks[0].Stop()
	defer ranks[0].Signal(syscall.SIGCONT)
	for _, c := range ranks[2:] {
		c.Signal(syscall.SIGKILL)
		c.Wait()
	}
	time.Sleep(100 * time.Millisecond)
	began := time.Now()
	ranks[1].Cue()
	ranks[1].Wait()
	if took := time.Since(began); took > 8*time.Second {
		t.Errorf("Abort took %v", took)
	}
}
