//go:build !noffi

package cluster_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/testing/launchtest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// A rank under a real launcher ends here, before TestMain.
func init() {
	launchtest.Serve(map[string]launchtest.Role{
		"work":      joined(workOnOneHost),
		"two-hosts": joined(workOnTwoHosts),
		"absent-0":  allBut(0),
		"absent-2":  allBut(2),
		"absent-3":  allBut(3),
		"partial":   greetWithoutRankTwo,
		"killed-0":  joined(killRank(0)),
		"killed-2":  joined(killRank(2)),
	})
}

// joined reports f's error, or else the name of the launcher.
func joined(f func(context.Context, *cluster.Job) error) launchtest.Role {
	return func(rank, size int) error {
		ctx, cancel := context.WithTimeout(context.Background(), testproc.Patience)
		defer cancel()
		j, err := cluster.Join(ctx, cluster.Config{})
		if err != nil {
			return err
		}
		defer j.Abort()
		if j.Rank() != rank || j.Size() != size {
			return fmt.Errorf("rank %d of %d joined as %d of %d", rank, size, j.Rank(), j.Size())
		}
		if err := f(ctx, j); err != nil {
			return blamed(err)
		}
		return errors.Join(errors.New(j.Launcher()), j.Close())
	}
}

func workOnOneHost(ctx context.Context, j *cluster.Job) error {
	if j.LocalRank() != j.Rank() || j.LocalSize() != j.Size() {
		return fmt.Errorf("rank %d is %d of %d on its host", j.Rank(), j.LocalRank(), j.LocalSize())
	}
	return useEachCall(ctx, j)
}

func useEachCall(ctx context.Context, j *cluster.Job) error {
	rank, size := j.Rank(), j.Size()
	s, err := j.Allocate(ctx, 8)
	if err != nil {
		return err
	}
	defer s.Close()
	root, all := []byte{byte(rank)}, make([]byte, size)
	all[rank] = byte(rank + 1)
	err = errors.Join(
		j.Broadcast(ctx, size-1, weft.Bytes(root)),
		j.AllGather(ctx, weft.Bytes(all)),
		s.Put(ctx, (rank+1)%size, 0, weft.Bytes([]byte{byte(rank + 1)})),
		j.Barrier(ctx),
	)
	below := all[(rank+size-1)%size]
	if err == nil && (root[0] != byte(size-1) || !bytes.Equal(all, []byte{1, 2, 3, 4}) || s.Bytes()[0] != below) {
		err = fmt.Errorf("the broadcast gave %v, the all-gather %v, and the put %v", root, all, s.Bytes())
	}
	return err
}

func allBut(absent int) launchtest.Role {
	return func(rank, _ int) error {
		if rank == absent {
			return nil
		}
		// Under the race detector a rank computes for a third of a second to arrive, and may have little of a core.
		_, err := cluster.Join(context.Background(), cluster.Config{Timeout: 10 * time.Second})
		return blamed(err)
	}
}

func killRank(victim int) func(context.Context, *cluster.Job) error {
	return func(ctx context.Context, j *cluster.Job) error {
		if err := j.Barrier(ctx); err != nil {
			return err
		}
		if j.Rank() == victim {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		return j.Barrier(ctx)
	}
}

// blamed puts what a RankError holds into its text, which is all that a rank can report.
func blamed(err error) error {
	if e, ok := errors.AsType[*cluster.RankError](err); ok {
		return fmt.Errorf("%v lost=%v: %w", e.Ranks, errors.Is(err, weft.ErrPeerLost), err)
	}
	return err
}

func TestLaunchersRunAJob(t *testing.T) {
	launchtest.Each(t, func(t *testing.T, l launchtest.Launcher) {
		if got := l.Run(t, 4, "work"); !slices.Equal(got, slices.Repeat([]string{l.Protocol}, 4)) {
			t.Errorf("%q", got)
		}
	})
}

func TestLaunchersAbsentRankIsNamed(t *testing.T) { othersName(t, "absent", false) }
func TestLaunchersKilledRankIsNamed(t *testing.T) { othersName(t, "killed", true) }

func othersName(t *testing.T, fate string, lost bool) {
	launchtest.Each(t, func(t *testing.T, l launchtest.Launcher) {
		check := func(t *testing.T, culprit int) {
			for rank, got := range l.Run(t, 4, fmt.Sprint(fate, "-", culprit)) {
				prefix := fmt.Sprintf("[%d] lost=%v: ", culprit, lost)
				named := strings.HasPrefix(got, prefix) && strings.Contains(got, fmt.Sprint("rank ", culprit))
				if rank != culprit && !named {
					t.Errorf("with rank %d %s, rank %d reported %q", culprit, fate, rank, got)
				}
			}
		}
		// The two jobs mostly wait, so they share one of the slots that -parallel allows.
		var jobs sync.WaitGroup
		for _, culprit := range []int{0, 2} {
			jobs.Go(func() { t.Run(fmt.Sprint("rank", culprit), func(t *testing.T) { check(t, culprit) }) })
		}
		jobs.Wait()
	})
}
