package sys

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"
)

func TestClearByReadingLeavesHolesAndTheStart(t *testing.T) {
	const start, size = 4096, 64<<20 + 17
	file, whole, err := CreateShared(size, true)
	if err != nil {
		t.Fatal(err)
	}
	defer Close(file)
	defer Unmap(whole)
	for _, at := range []int{start - 1, start, size / 2, size - 1} {
		whole[at] = 1
	}
	clearByReading(file, whole, start)
	var st unix.Stat_t
	if err := unix.Fstat(file, &st); err != nil || st.Blocks*512 > size/4 {
		t.Fatalf("the file holds %d bytes: %v", st.Blocks*512, err)
	}
	if whole[start-1] != 1 || bytes.Count(whole, []byte{0}) != size-1 {
		t.Fatal("not just the bytes from the offset on are zero")
	}
}
