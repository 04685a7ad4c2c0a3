package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"net"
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

func init() { roles["rank"] = rankRole }

// rankRole is a rank of a job. Its arguments are the rendezvous address, its rank, the job's size, the rank to
// connect to or "next", and then its script. Rank 0 prints its address, and each rank prints a line when all
// have connected. At the end of the script it exits without Close, as a program that fails would.
func rankRole(args []string) error {
	ctx := context.Background()
	cfg := cluster.Config{Rendezvous: args[0], Listening: func(at net.Addr) { fmt.Println(at) }}
	cfg.Rank, _ = strconv.Atoi(args[1])
	cfg.Size, _ = strconv.Atoi(args[2])
	to, _ := strconv.Atoi(args[3])
	if args[3] == "next" {
		to = (cfg.Rank + 1) % cfg.Size
	}
	j, err := cluster.Join(ctx, cfg)
	if err != nil {
		return err
	}
	s, err := j.Allocate(ctx, 8)
	var ep *weft.Endpoint
	if err == nil && to != j.Rank() {
		ep, err = j.Endpoint(ctx, to)
	}
	if err := errors.Join(err, j.Barrier(ctx)); err != nil {
		return err
	}
	if ep == nil {
		fmt.Println("ready")
	} else {
		fmt.Println(ep.LocalAddr(), ep.RemoteAddr(), ep.Path().Transport)
	}
	for _, action := range args[4:] {
		if action == "pause" {
			testproc.AwaitCue()
			continue
		}
		err := act(ctx, action, j, s, ep)
		var ranks []int
		if e, ok := errors.AsType[*cluster.RankError](err); ok {
			ranks = e.Ranks
		}
		fmt.Println(ranks, errors.Is(err, weft.ErrPeerLost), err)
	}
	return nil
}

// act performs one word of a script.
func act(ctx context.Context, action string, j *cluster.Job, s *cluster.Symmetric, ep *weft.Endpoint) (err error) {
	switch action {
	case "barrier":
		err = j.Barrier(ctx)
	case "barriers":
		for err == nil {
			err = j.Barrier(ctx)
		}
	case "brief-barrier":
		brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		defer cancel()
		err = j.Barrier(brief)
	case "broadcast":
		err = j.Broadcast(ctx, 0, weft.Buffer{})
	case "deadline":
		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err = j.Broadcast(ctx, 0, weft.Buffer{}); err == nil {
			err = j.Barrier(brief)
		}
	case "wait":
		_, err = s.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
	case "receive":
		_, err = ep.Recv(ctx, 1, weft.Buffer{})
	case "put":
		var remote *weft.Remote
		remote, err = s.Remote(ctx, 2)
		for err == nil {
			err = errors.Join(remote.Put(ctx, 4, weft.Bytes(make([]byte, 4))), remote.Flush(ctx))
			time.Sleep(time.Millisecond)
		}
	case "dial-1":
		_, err = j.Endpoint(ctx, 1)
	case "dial-all":
		for rank := 2; rank < j.Size(); rank++ {
			_, _ = j.Endpoint(ctx, rank) // The test needs only most of them.
		}
	case "greet":
		if j.Rank()%2 == 0 {
			err = greet(ctx, j, (j.Rank()+2)%4, false)
		}
		err = errors.Join(err, j.Barrier(ctx), j.Close())
	case "abort":
		j.Abort()
	case "close":
		err = j.Close()
	}
	return err
}

// startScripts runs a job with a rank for each script, and returns when all have connected to the rank to.
func startScripts(t *testing.T, to string, env, scripts []string) []*testproc.Child {
	t.Helper()
	ranks, address := make([]*testproc.Child, len(scripts)), "127.0.0.1:0"
	for rank, script := range scripts {
		args := append([]string{address, strconv.Itoa(rank), strconv.Itoa(len(scripts)), to}, strings.Fields(script)...)
		ranks[rank] = testproc.Start(t, testproc.Spec{Role: "rank", Args: args, Env: env})
		if rank == 0 {
			address = ranks[0].Line()
		}
	}
	for _, c := range ranks {
		c.Line()
	}
	return ranks
}

// startRanks runs a job whose ranks form a ring, and all have the same script.
func startRanks(t *testing.T, path, script string, size int, env ...string) []*testproc.Child {
	t.Helper()
	return startScripts(t, "next", append(env, "WEFT_TRANSPORTS="+path), slices.Repeat([]string{script}, size))
}

// The others exit as they fail, and none of that may be taken for the cause.
func TestAKilledRankIsNamedByAllTheOthers(t *testing.T) {
	for _, path := range paths() {
		for _, script := range []string{"barriers", "wait"} {
			for _, victim := range []int{0, 5} {
				ranks := startRanks(t, path, script, 7)
				ranks[victim].Signal(syscall.SIGKILL)
				for rank, c := range ranks {
					if rank == victim {
						continue
					}
					got, prefix := c.Line(), fmt.Sprintf("[%d] true ", victim)
					if !strings.HasPrefix(got, prefix) || !strings.Contains(got, fmt.Sprintf("rank %d (", victim)) {
						t.Errorf("over %s, in %s, rank %d was killed and rank %d got %s", path, script, victim, rank, got)
					}
				}
			}
		}
	}
}

func TestAnEndpointsOwnErrorsNameTheRank(t *testing.T) {
	ranks := startRanks(t, "shm", "receive", 3)
	ranks[2].Signal(syscall.SIGKILL)
	if got := ranks[1].Line(); !strings.Contains(got, "true weft: receive from rank 2 (") {
		t.Errorf("rank 1 got %s", got)
	}
}

// Rank 3 waits for the stopped one in a broadcast, and so is late for the barrier too.
func TestAStoppedRankIsNamed(t *testing.T) {
	t.Parallel()
	ranks := startRanks(t, "shm", "pause deadline", 5)
	ranks[2].Stop()
	for _, rank := range []int{0, 1, 3, 4} {
		ranks[rank].Cue()
	}
	for _, rank := range []int{0, 1, 3, 4} {
		if got := ranks[rank].Line(); !strings.HasPrefix(got, "[2] false ") || !strings.Contains(got, "stopped") {
			t.Errorf("rank %d got %s", rank, got)
		}
	}
}

func TestAStoppedRankIsWaitedForAtItsFirstUse(t *testing.T) {
	t.Parallel()
	ranks := startRanks(t, "shm", "pause greet", 4, "WEFT_HANDSHAKE_TIMEOUT=1s")
	ranks[2].Stop()
	for _, c := range ranks {
		c.Cue()
	}
	time.Sleep(2500 * time.Millisecond)
	ranks[2].Signal(syscall.SIGCONT)
	for rank, c := range ranks {
		if got := c.Line(); got != "[] false <nil>" {
			t.Errorf("rank %d got %s", rank, got)
		}
	}
}

// Each of two hosts has two ranks, and two cables join them. The rendezvous is on the first.
func TestRanksOnTwoHostsFindEachOther(t *testing.T) {
	for _, c := range []struct {
		env, want string
		named     bool
	}{{"", "10.1.0.", true}, {"", "10.1.0.", false}, {"fast", "10.2.0.", true}, {"10.2.0.0/16", "10.2.0.", false}} {
		hosts := []*testproc.Host{testproc.NewHost(t), testproc.NewHost(t)}
		hosts[0].Join(hosts[1], "slow", "10.1.0.1", "10.1.0.2")
		hosts[0].Join(hosts[1], "fast", "10.2.0.1", "10.2.0.2")
		var ranks []*testproc.Child
		for rank := 3; rank >= 0; rank-- {
			// On its own host, rank 0's name may lead to loopback, as Debian has it and as 0.0.0.0 does.
			address := map[bool]string{true: "0.0.0.0:7000", false: "10.1.0.1:7000"}[rank < 2 && c.named]
			hosts[rank/2].Run("ip link set dev lo up")
			ranks = append([]*testproc.Child{hosts[rank/2].Start(t, testproc.Spec{
				Role: "rank", Args: []string{address, strconv.Itoa(rank), "4", "next", "close"},
				Env: []string{"WEFT_SECRET=" + testSecret, "WEFT_INTERFACE=" + c.env},
			})}, ranks...)
		}
		if at := ranks[0].Line(); !c.named && at != "10.1.0.1:7000" {
			t.Errorf("rank 0 listens at %s, beyond the address that it was given", at)
		}
		for rank, child := range ranks {
			ring := strings.Fields(child.Line())
			onCable := strings.HasPrefix(ring[0], c.want) && strings.HasPrefix(ring[1], c.want)
			if across := rank%2 == 1; across != (ring[2] == "tcp") || across && !onCable {
				t.Errorf("with interface %q, rank %d reaches the next by %v", c.env, rank, ring)
			}
			if got := child.Line(); got != "[] false <nil>" {
				t.Errorf("rank %d closed with %s", rank, got)
			}
		}
	}
}
