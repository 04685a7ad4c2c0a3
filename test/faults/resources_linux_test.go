package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// resources counts what this process could leak.
type resources struct {
	goroutines  int
	descriptors []string
	mappings    []string // all but the anonymous private ones, which the Go runtime makes as it likes
	heap        int
}

// heapSlack is for what stays at its greatest size: the runtime's records of
// goroutines and threads, and the node's scratch space and tables.
const heapSlack = 512 << 10

func held() resources {
	h := resources{goroutines: runtime.NumGoroutine(), descriptors: descriptors(), heap: liveHeap()}
	for _, line := range mappings() {
		if fields := strings.Fields(line); fields[4] != "0" { // the inode
			h.mappings = append(h.mappings, line)
		}
	}
	return h
}

func descriptors() (targets []string) {
	names, _ := filepath.Glob("/proc/self/fd/*") // the pattern is good
	for _, name := range names {
		if target, err := os.Readlink(name); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func mappings() []string {
	text, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		panic(err)
	}
	return strings.Split(strings.TrimSpace(string(text)), "\n")
}

func liveHeap() int {
	runtime.GC()
	runtime.GC() // the second empties every sync.Pool
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func (h resources) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %d mappings, %d KiB of heap",
		h.goroutines, len(h.descriptors), len(h.mappings), h.heap>>10)
}

// beyond describes what h has more of than base, or is empty.
func (h resources) beyond(base resources) string {
	switch {
	case h.goroutines > base.goroutines:
		return "goroutines have leaked"
	case len(h.descriptors) > len(base.descriptors):
		return "descriptors have leaked:\n" + strings.Join(h.descriptors, "\n")
	case len(h.mappings) > len(base.mappings):
		return "mappings have leaked:\n" + strings.Join(h.mappings, "\n")
	case h.heap > base.heap+heapSlack:
		return "heap has leaked"
	}
	return ""
}

// isResting reports whether this process uses next to no processor time for a moment.
func isResting() bool {
	const moment = 40 * time.Millisecond
	used := func() time.Duration {
		var ts unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &ts) // the clock exists
		return time.Duration(ts.Nano())
	}
	before := used()
	time.Sleep(moment)
	return used()-before < moment/50
}
