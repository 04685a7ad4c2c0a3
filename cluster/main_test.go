package cluster_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const testSecret = "a secret that only the ranks of these tests have"

// roles are what a child process can be.
var roles = map[string]func(args []string) error{}

func TestMain(m *testing.M) {
	testproc.Serve(roles)
	// The parallel tests mostly wait for timeouts, so more of them than there are cores can overlap.
	// Under the race detector they compute more. The command line is parsed later, and overrides this.
	overlap := map[bool]int{false: 8, true: 4}[sys.Race]
	_ = flag.Set("test.parallel", strconv.Itoa(max(overlap, runtime.GOMAXPROCS(0))))
	remove := gputest.Install()
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
		remove()
		os.Exit(status)
	}))
}

func paths() []string {
	if runtime.GOOS != "linux" {
		return []string{"tcp"}
	}
	return []string{"shm", "tcp"}
}

// repeats returns n, or at most 2 under -short.
func repeats(n int) int {
	if testing.Short() {
		return min(n, 2)
	}
	return n
}

// patient returns a context that ends only if the test hangs.
func patient(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), testproc.Patience)
	tb.Cleanup(cancel)
	return ctx
}

// gather has the ranks of a job of that size join, all in this process. Rank 0 must be among them.
func gather(tb testing.TB, cfg cluster.Config, size int, ranks ...int) ([]*cluster.Job, []error) {
	tb.Helper()
	jobs, errs := make([]*cluster.Job, len(ranks)), make([]error, len(ranks))
	cfg.Size, cfg.Rendezvous = size, "127.0.0.1:0"
	ctx := patient(tb)
	var all sync.WaitGroup
	first := cfg
	first.Listening = func(at net.Addr) {
		for i := 1; i < len(ranks); i++ {
			cfg := cfg
			cfg.Rank, cfg.Rendezvous = ranks[i], at.String()
			all.Go(func() { jobs[i], errs[i] = cluster.Join(ctx, cfg) })
		}
	}
	jobs[0], errs[0] = cluster.Join(ctx, first)
	all.Wait()
	tb.Cleanup(func() {
		for _, j := range jobs {
			if j != nil {
				j.Abort()
			}
		}
	})
	return jobs, errs
}

// start returns a whole job, all in this process.
func start(tb testing.TB, path string, size int) []*cluster.Job {
	tb.Helper()
	ranks := make([]int, size)
	for i := range ranks {
		ranks[i] = i
	}
	jobs, errs := gather(tb, cluster.Config{Node: weft.Config{Transports: []string{path}}}, size, ranks...)
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
	return jobs
}

// each runs f for all the jobs at once, and returns their errors.
func each(jobs []*cluster.Job, f func(*cluster.Job) error) []error {
	errs := make([]error, len(jobs))
	var all sync.WaitGroup
	for i, j := range jobs {
		all.Go(func() {
			if err := f(j); err != nil {
				errs[i] = fmt.Errorf("at rank %d: %w", j.Rank(), err)
			}
		})
	}
	all.Wait()
	return errs
}

// succeed is like each, but fails the test on any error. A rank that fails aborts, so that no other waits for
// it.
func succeed(tb testing.TB, jobs []*cluster.Job, f func(*cluster.Job) error) {
	tb.Helper()
	errs := each(jobs, func(j *cluster.Job) error {
		err := f(j)
		if err != nil {
			j.Abort()
		}
		return err
	})
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

// blames checks that each error is a RankError for those ranks, with those words.
func blames(tb testing.TB, errs []error, words string, ranks ...int) {
	tb.Helper()
	for _, err := range errs {
		e, ok := errors.AsType[*cluster.RankError](err)
		if !ok || !slices.Equal(e.Ranks, ranks) || !strings.Contains(err.Error(), words) {
			tb.Errorf("got %v, want an error that blames %v and says %q", err, ranks, words)
		}
	}
}

func without(jobs []*cluster.Job, rank int) []*cluster.Job {
	return slices.Delete(slices.Clone(jobs), rank, rank+1)
}
