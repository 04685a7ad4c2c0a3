package shm

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// leaveOnlyRequiredDescriptors opens files until headroom refuses what is optional, and grants what is required.
func leaveOnlyRequiredDescriptors(t *testing.T) {
	t.Helper()
	const most = 256
	var limit syscall.Rlimit
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	if err == nil {
		err = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: most, Max: limit.Max})
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) // It was in force before.
		_ = headroom.ConfirmDescriptors(headroom.Optional)   // This has headroom measure again.
	})
	// The reserve is 32, and what is optional leaves twice that. A new descriptor has the lowest free number.
	for highest := 0; highest < most-48; {
		file, err := os.Open(os.DevNull)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = file.Close() })
		highest = int(file.Fd())
	}
	// Where measuring is slow, headroom keeps a measurement for some milliseconds.
	for range 1000 {
		if headroom.DescriptorsFor(headroom.Optional, 0) != nil {
			return
		}
		time.Sleep(time.Millisecond)
	}
	t.Fatal("there are still descriptors to spare")
}

func TestFileIsNotKeptFromWhatConnectionsNeed(t *testing.T) {
	a, b := pair(t)
	file, err := unix.MemfdCreate("segment", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer sys.Close(file)
	leaveOnlyRequiredDescriptors(t)
	err = errors.Join(a.Offer(file), b.readSocket())
	if err != nil || len(b.files) != 1 || b.files[0].lost != nil {
		t.Fatalf("the link holds %v with the error %v, want one file", b.files, err)
	}
	arrived := b.files[0].file
	_, err = b.TakeFile()
	if !errors.Is(err, headroom.ErrLimit) {
		t.Fatalf("got %v, want a limit", err)
	}
	_, err = unix.FcntlInt(uintptr(arrived), unix.F_GET_SEALS, 0)
	if err == nil {
		t.Fatal("the file is still open")
	}
}
