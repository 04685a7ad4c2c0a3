//go:build !noffi

package launch

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/launchtest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestMain(m *testing.M) {
	launchtest.Serve(map[string]launchtest.Role{
		"share": func(rank, size int) error { return shareAs(rank, size, testproc.Patience) },
		"late": func(rank, size int) error {
			if rank == 0 {
				time.Sleep(2500 * time.Millisecond) // past announceDelay, and a PMIx_Get's timeout
			}
			return shareAs(rank, size, testproc.Patience)
		},
		"absent": func(rank, size int) error {
			if rank == 0 || rank == 2 {
				return nil
			}
			return shareAs(rank, size, 4*time.Second)
		},
	})
	// The parallel tests mostly wait for timeouts, so they all run at once. The command line overrides this.
	_ = flag.Set("test.parallel", "8")
	os.Exit(m.Run())
}

func shareAs(rank, size int, timeout time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	place, err := Find(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, place.Store.Close()) }()
	if place.Rank != rank || place.Size != size || !place.OneHost {
		return fmt.Errorf("rank %d of %d found %+v", rank, size, place)
	}
	got, err := place.Store.Share(ctx, valueOf(rank, maxValue))
	if err != nil {
		return err
	}
	if !bytes.Equal(got, valueOf(0, maxValue)) {
		return fmt.Errorf("got %x", got)
	}
	// Its error also says which launcher was found.
	_, err = Find(ctx)
	return err
}

func TestLaunchersPassRankZerosValueOnce(t *testing.T) {
	launchtest.Each(t, func(t *testing.T, l launchtest.Launcher) {
		for role, size := range map[string]int{"share": 1, "late": 4} {
			want := l.Protocol + ": this process has joined its job before, or tried to, and the launcher allows that once"
			if got := l.Run(t, size, role); !slices.Equal(got, slices.Repeat([]string{want}, size)) {
				t.Errorf("%s: %q", role, got)
			}
		}
	})
}

func TestLaunchersAbsentRanksAreNamed(t *testing.T) {
	launchtest.Each(t, func(t *testing.T, l launchtest.Launcher) {
		want := map[string]string{"pmi": "pmi: ranks [0 2]", "pmix": "pmix: ranks [0]"}[l.Protocol]
		want += " have not arrived: context deadline exceeded"
		if got := l.Run(t, 4, "absent"); !slices.Equal(got, []string{"ok", want, "ok", want}) {
			t.Errorf("%q", got)
		}
	})
}

func TestLaunchersSrunWithoutPMIGivesTheCure(t *testing.T) {
	if !launchtest.InSlurm() {
		t.Skip("scripts/test-slurm.sh runs it")
	}
	for _, got := range launchtest.Srun("none").Run(t, 2, "share") {
		if !strings.Contains(got, "--mpi=pmix or --mpi=pmi2") {
			t.Error(got)
		}
	}
}
