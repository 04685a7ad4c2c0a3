package headroom

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// defaultMaxMapCount is Linux's default for vm.max_map_count.
const defaultMaxMapCount = 65530

func softLimit(resource int) int {
	limit := unix.Rlimit{Cur: math.MaxInt}
	_ = unix.Getrlimit(resource, &limit) // It fails only for an unknown resource.
	return int(min(limit.Cur, math.MaxInt))
}

// measureDescriptors ignores the estimate, which is useless because callers do not report closed descriptors.
func measureDescriptors(int) measurement {
	m := measurement{limit: softLimit(unix.RLIMIT_NOFILE)}
	path := "/dev/fd"
	if runtime.GOOS == "linux" {
		// Since Linux 6.2 the directory's size is the count.
		path = "/proc/self/fd"
		info, err := os.Stat(path)
		if err == nil && info.Size() > 0 {
			m.used = int(info.Size())
			return m
		}
	}
	names, err := list(path)
	m.used = len(names)
	m.entries = len(names)
	if IsShortage(err) {
		m.used = m.limit
	}
	return m
}

func list(path string) ([]string, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(0)
}

func measureMappings(estimate int) measurement {
	m := measurement{used: estimate, limit: math.MaxInt}
	if runtime.GOOS != "linux" {
		return m
	}
	m.limit = readNumber("/proc/sys/vm/max_map_count", defaultMaxMapCount)
	lines, err := countLines("/proc/self/maps")
	if err == nil {
		// The kernel merges adjacent private mappings, and freeing every other one would split them again.
		m.used = lines + len(private)/2
		m.entries = lines
	}
	return m
}

func measureAddressSpace(estimate int) measurement {
	page := os.Getpagesize()
	return measurement{
		used:  readNumber("/proc/self/statm", (estimate+page-1)/page) * page,
		limit: min(softLimit(unix.RLIMIT_AS), sys.AddressSpace()),
	}
}

// readNumber returns the number that a file starts with, or otherwise if it cannot be read.
func readNumber(path string, otherwise int) int {
	text, _ := os.ReadFile(path)
	number := otherwise
	_, _ = fmt.Sscan(string(text), &number)
	return number
}

// lineCounter counts the lines that are written to it.
type lineCounter int

func (c *lineCounter) Write(p []byte) (int, error) {
	*c += lineCounter(bytes.Count(p, []byte{'\n'}))
	return len(p), nil
}

// countLines does not hold the file in memory, since the list of mappings can have megabytes.
func countLines(path string) (int, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	var lines lineCounter
	_, err = file.WriteTo(&lines)
	return int(lines), err
}
