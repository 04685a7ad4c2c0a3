package mapped

import (
	"bytes"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// share returns memory whose first byte is 7, and a view of it.
func share(t *testing.T, size int, readOnly bool) (*Memory, *View) {
	t.Helper()
	m, err := Allocate(size, readOnly, true)
	if err != nil {
		t.Fatal(err)
	}
	m.Atomics, m.Data[0] = !readOnly, 7
	m.Offered.Store(true)
	v, err := Open(m.File, size, !readOnly, new(Quota))
	if err != nil {
		t.Fatal(err)
	}
	return m, v
}

func await(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for began := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("never happened: " + what)
		}
	}
}

func TestAtomicWordsOutlastTheCloseButNotForEver(t *testing.T) {
	m, v := share(t, 8, false)
	defer v.Close()
	began := time.Now()
	m.Revoke()
	m.Free()
	await(t, "the word is zeroed", func() bool { return v.Data[0] == 0 })
	if waited := time.Since(began); waited < maxLinger || !v.Wiped() {
		t.Fatalf("the word was zeroed after %v, and Wiped is %v", waited, v.Wiped())
	}
}

func TestPagesGoAtOnceWhenNoViewIsLeft(t *testing.T) {
	m, v := share(t, 8, false)
	onlooker, err := Open(m.File, 8, false, new(Quota))
	if err != nil {
		t.Fatal(err)
	}
	defer onlooker.Close()
	v.Close()
	m.Revoke()
	m.Free()
	if onlooker.Data[0] != 0 {
		t.Fatal("the page is still there")
	}
}

func TestReadOnlyMemoryIsClearedAndItsHolesStay(t *testing.T) {
	const size = 64 << 20
	m, v := share(t, size, true)
	defer v.Close()
	m.Data[size/2+5], m.Data[size-1] = 1, 1
	file, err := unix.Dup(m.File)
	if err != nil {
		t.Fatal(err)
	}
	defer os.NewFile(uintptr(file), "region").Close() //nolint:errcheck // Nothing was written through it.
	m.Revoke()
	m.Free()
	var st unix.Stat_t
	if err := unix.Fstat(file, &st); err != nil || st.Blocks*512 > size/4 {
		t.Fatalf("the file holds %d bytes: %v", st.Blocks*512, err)
	}
	if bytes.Count(v.Data, []byte{0}) != size {
		t.Fatal("the last contents are still there")
	}
}
