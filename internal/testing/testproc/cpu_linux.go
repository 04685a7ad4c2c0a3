package testproc

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime returns the CPU time that a process has used.
func CPUTime(tb testing.TB, pid int) time.Duration {
	tb.Helper()
	const schedulerClock = 2 // This and the id make the clock of clock_getcpuclockid(3).
	var used unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &used); err != nil {
		tb.Fatal(err)
	}
	return time.Duration(used.Nano())
}
