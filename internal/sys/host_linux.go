package sys

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// SetAffinity confines every thread of this process, present and future, to cpus.
func SetAffinity(cpus []int) error {
	var want, got unix.CPUSet
	for _, cpu := range cpus {
		want.Set(cpu)
	}
	// A new thread inherits its creator's mask, so repeat until a pass finds no new thread.
	pinned := map[int]bool{}
	for fresh := true; fresh; {
		fresh = false
		tasks, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, task := range tasks {
			if tid, err := strconv.Atoi(task.Name()); err == nil && !pinned[tid] {
				pinned[tid], fresh = true, true
				_ = unix.SchedSetaffinity(tid, &want) // The thread may have exited. The result is checked below.
			}
		}
	}
	if err := unix.SchedGetaffinity(0, &got); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	for _, cpu := range cpus {
		if !got.IsSet(cpu) {
			return fmt.Errorf("CPU %d is not available to this process", cpu)
		}
	}
	return nil
}

// Memory returns the size of the machine's memory, or 0 if that is unknown.
func Memory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return 0
	}
	return info.Totalram * uint64(info.Unit)
}
