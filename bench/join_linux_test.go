package bench

import (
	"context"
	"fmt"
	"net"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const timedBarriers = 200

// member joins a job at a cue, and then passes barriers at two more. It prints a line after each part.
func member(args []string) error {
	ctx := context.Background()
	cfg := cluster.Config{Rendezvous: args[0], Listening: func(at net.Addr) { fmt.Println(at) }}
	cfg.Rank, _ = strconv.Atoi(args[1])
	cfg.Size, _ = strconv.Atoi(args[2])
	if cfg.Rank != 0 {
		fmt.Println("started")
		testproc.AwaitCue()
	}
	job, err := cluster.Join(ctx, cfg)
	for _, barriers := range []int{1, timedBarriers, 0} {
		if err != nil {
			return err
		}
		fmt.Println("done")
		testproc.AwaitCue()
		debug.FreeOSMemory()
		fmt.Println("settled")
		testproc.AwaitCue()
		for i := 0; i < barriers && err == nil; i++ {
			err = job.Barrier(ctx)
		}
	}
	return job.Close()
}

// BenchmarkJoin times processes that have already started, from their calls of Join until the last returns. The
// memory figures are a rank's anonymous and shared pages, and are for rank 1 unless they name rank 0.
func BenchmarkJoin(b *testing.B) {
	for _, size := range []int{8, 80} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			samples := map[string][]float64{}
			for b.Loop() {
				for unit, value := range joinOnce(b, size) {
					samples[unit] = append(samples[unit], value)
				}
			}
			b.ReportMetric(0, "ns/op")
			for unit, values := range samples {
				slices.Sort(values)
				b.ReportMetric(values[len(values)/2], unit)
			}
		})
	}
}

func joinOnce(b *testing.B, size int) map[string]float64 {
	ranks, address := make([]*testproc.Child, size), "127.0.0.1:0"
	for i := range ranks {
		args := []string{address, strconv.Itoa(i), strconv.Itoa(size)}
		env := []string{"WEFT_SECRET=the benchmark's own"}
		ranks[i] = testproc.Start(b, testproc.Spec{Role: "member", Args: args, Env: env})
		if line := ranks[i].Line(); i == 0 {
			address = line
		}
	}
	step := func(cued []*testproc.Child) float64 {
		start := time.Now()
		for _, c := range cued {
			c.Cue()
		}
		for _, c := range ranks {
			c.Line()
		}
		return time.Since(start).Seconds() * 1e3
	}
	resident := func(c *testproc.Child) float64 {
		status := fmt.Sprintf("/proc/%d/status", c.Pid())
		return float64(testproc.Sum(b, status, "RssAnon") + testproc.Sum(b, status, "RssShmem"))
	}
	m := map[string]float64{"KiB-before": resident(ranks[1])}
	m["ms-join"] = step(ranks[1:])
	step(ranks)
	m["KiB-joined"], m["KiB-rank-0"] = resident(ranks[1]), resident(ranks[0])
	m["ms-first-barrier"] = step(ranks)
	step(ranks)
	m["KiB-connected"] = resident(ranks[1])
	m["ms/barrier"] = step(ranks) / timedBarriers
	step(ranks)
	for _, c := range ranks {
		c.Cue()
	}
	for i, c := range ranks {
		if c.Wait() != 0 {
			b.Fatalf("rank %d failed", i)
		}
	}
	return m
}
