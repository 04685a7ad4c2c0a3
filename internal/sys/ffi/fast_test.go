//go:build linux && (amd64 || arm64) && !noffi

package ffi

import (
	"syscall"
	"testing"
)

func TestCallsInTurnStopAtTheFirstResultThatIsNotZero(t *testing.T) {
	labs := Process.Find("labs")
	call := func(n int) Call { return Call{Func: labs, Args: Args{uintptr(n)}, Result: 9} }
	calls := []Call{call(0), call(-1 << 32), call(-5), call(0)} // The second result is 0 as an int.
	made := InTurn(calls)
	if made != 3 || calls[0].Result != 0 || calls[1].Result != 1<<32 || calls[2].Result != 5 || calls[3].Result != 9 {
		t.Fatalf("%d calls were made: %+v", made, calls)
	}
	if made := InTurn(calls[:2]); made != 2 {
		t.Fatalf("%d of 2 calls were made", made)
	}
}

func TestFastPassesSixArgumentsAndDoesNotAllocate(t *testing.T) {
	file, err := syscall.Open("/proc/self/exe", syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Close(file) }()
	const offset = 1 << 16
	var want [8]byte
	if _, err := syscall.Pread(file, want[:], offset); err != nil {
		t.Fatal(err)
	}
	mmap, munmap := Process.Find("mmap"), Process.Find("munmap")
	allocations := testing.AllocsPerRun(100, func() {
		address := mmap.Fast(&Args{0, 8, syscall.PROT_READ, syscall.MAP_PRIVATE, uintptr(file), offset})
		if int(address) == -1 || *At[[8]byte](address) != want || munmap.Fast(&Args{address, 8}) != 0 {
			t.Fatal("the mapping does not have the file's bytes")
		}
	})
	if allocations > 0 {
		t.Fatalf("%v allocations", allocations)
	}
}
