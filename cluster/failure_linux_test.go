package cluster_test

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

var trials = flag.Int("trials", 4, "how many jobs TestARankThatFollowsAKilledOneIsNotBlamed runs for each script")

// startActors runs a job with a rank for each script, in which every other rank has connected to rank 2.
func startActors(t *testing.T, scripts ...string) []*testproc.Child {
	t.Helper()
	return startScripts(t, "2", nil, scripts)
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
		for trial := range repeats(*trials) {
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
		t.Run(fmt.Sprint("host", dropper), func(t *testing.T) {
			t.Parallel()
			hosts := []*testproc.Host{testproc.NewHost(t), testproc.NewHost(t)}
			hosts[0].Join(hosts[1], "cable", "10.1.0.1", "10.1.0.2")
			var ranks []*testproc.Child
			for rank, script := range [][]string{{"pause", "dial-1"}, {"pause"}, {"pause"}} {
				host := hosts[rank%2]
				host.Run("ip link set dev lo up")
				ranks = append(ranks, host.Start(t, testproc.Spec{
					Role: "rank", Args: append([]string{"10.1.0.1:7000", strconv.Itoa(rank), "3", "2"}, script...),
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
		})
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
