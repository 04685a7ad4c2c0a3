//go:build !noffi

package cluster_test

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/testing/launchtest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// workOnTwoHosts checks that the even ranks share one host and the odd ranks another, and uses the job.
func workOnTwoHosts(ctx context.Context, j *cluster.Job) error {
	if j.LocalRank() != j.Rank()/2 || j.LocalSize() != 2 {
		return fmt.Errorf("rank %d is %d of %d on its host", j.Rank(), j.LocalRank(), j.LocalSize())
	}
	for rank := range j.Size() {
		if rank == j.Rank() {
			continue
		}
		ep, err := j.Endpoint(ctx, rank)
		if err != nil {
			return err
		}
		if path := ep.Path().Transport; (path == "shm") != (rank%2 == j.Rank()%2) {
			return fmt.Errorf("rank %d reaches rank %d over %s", j.Rank(), rank, path)
		}
	}
	return useEachCall(ctx, j)
}

func runOnTwoHosts(t *testing.T, l launchtest.Launcher, want string) {
	if got := l.Run(t, 4, "two-hosts"); !slices.Equal(got, slices.Repeat([]string{want}, 4)) {
		t.Errorf("%q", got)
	}
}

func TestLaunchersRunAJobOnHostsWhoseNamesDoNotResolve(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "", func(t *testing.T, l launchtest.Launcher) { runOnTwoHosts(t, l, l.Protocol) })
}

func TestLaunchersRunAJobWhoseFirstHostIsCalledLocalhost(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "mpiexec", func(t *testing.T, l launchtest.Launcher) {
		l.FirstHost = "localhost"
		runOnTwoHosts(t, l, l.Protocol)
	})
}

func TestLaunchersNameAnAbsentRankOfAnotherHost(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "", func(t *testing.T, l launchtest.Launcher) {
		for rank, got := range l.With("WEFT_INTERFACE=10.3.0.0/24").Run(t, 4, "absent-3") {
			if rank != 3 && !strings.HasPrefix(got, "[3] lost=false: ") {
				t.Errorf("rank %d reported %q", rank, got)
			}
		}
	})
}

func TestLaunchersThatPassValuesOnlyInAFence(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "pmix", func(t *testing.T, l launchtest.Launcher) {
		l = l.With("WEFT_LIBPMIX="+compileFenceOnly(t), "WEFT_INTERFACE=10.3.0.0/24")
		runOnTwoHosts(t, l, "pmix")
		got := l.Run(t, 4, "absent-3")
		if !strings.Contains(got[1], "not all 4 ranks have arrived") && !strings.Contains(got[1], "PMIx_Fence") {
			t.Errorf("without rank 3, rank 1 reported %q", got[1])
		}
		if slices.Contains(got, "") {
			t.Errorf("a rank has died in leaving a fence that is not over: %q", got)
		}
	})
}

// greetWithoutRankTwo uses a job that has begun without that rank, whose fence therefore never ends.
func greetWithoutRankTwo(rank, _ int) error {
	if rank == 2 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), testproc.Patience)
	defer cancel()
	// The others have longer than rank 0, whose timeout begins the job.
	timeout := map[bool]time.Duration{true: 8 * time.Second, false: testproc.Patience}[rank == 0]
	j, err := cluster.Join(ctx, cluster.Config{Timeout: timeout, Partial: true, Interface: "10.3.0.0/24"})
	if err != nil {
		return err
	}
	defer j.Abort()
	if rank != 3 {
		err = greet(ctx, j, 1-rank, false)
	}
	return errors.Join(err, j.Close())
}

func TestLaunchersWithPMIxRunAPartialJob(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "pmix", func(t *testing.T, l launchtest.Launcher) {
		if got := l.Run(t, 4, "partial"); !slices.Equal(got, slices.Repeat([]string{"ok"}, 4)) {
			t.Errorf("%q", got)
		}
	})
}

func TestRanksInContainersOfOneHostMeetOnTheirInterface(t *testing.T) {
	t.Parallel()
	got := launchtest.InContainers().With("WEFT_INTERFACE=eth").Run(t, 4, "work")
	if !slices.Equal(got, slices.Repeat([]string{"pmi"}, 4)) {
		t.Errorf("%q", got)
	}
}

func compileFenceOnly(t *testing.T) (library string) {
	headers, _ := filepath.Glob("/usr/lib/*/pmix2/include")
	if len(headers) == 0 {
		testproc.Skip(t, "it needs Debian's libpmix-dev")
	}
	library = filepath.Join(t.TempDir(), "libpmix.so")
	cc := exec.Command("cc", "-shared", "-fPIC", "-I", headers[0], "-o", library, "-x", "c", "-",
		"-L", filepath.Join(headers[0], "../lib"), "-Wl,--no-as-needed", "-lpmix")
	if cc.Err != nil {
		testproc.Skip(t, cc.Err.Error())
	}
	cc.Stdin = strings.NewReader(fenceOnlySource)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return library
}

//go:embed testdata/fence_only.c
var fenceOnlySource string

func TestLaunchersOpenMPIWorksWithoutLibpmix(t *testing.T) {
	launchtest.EachOnTwoHosts(t, "mpirun", func(t *testing.T, l launchtest.Launcher) {
		l = l.With("WEFT_LIBPMIX=/no/such/file", "WEFT_RENDEZVOUS=10.3.0.1:7400", "WEFT_SECRET="+strings.Repeat("s", 32))
		runOnTwoHosts(t, l, "environment")
	})
}
