package ibverbs

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/config/units"
)

// Explain adds the cure to an error that the limit on locked memory may have caused.
func Explain(err error, what string, need int) error {
	var limit unix.Rlimit
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) && !errors.Is(err, syscall.EAGAIN) ||
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "\nVmPin:")
	pinned := 0
	_, _ = fmt.Sscan(rest, &pinned) // It stays 0 if the kernel does not say.
	return fmt.Errorf("%w: the limit on locked memory is %s, of which %s is in use, and %s needs %s; "+
		"raise it with ulimit -l, LimitMEMLOCK in a systemd unit, or --ulimit memlock=-1 for a container",
		err, units.FormatSize(int(limit.Cur)), units.FormatSize(pinned<<10), what, units.FormatSize(need))
}
