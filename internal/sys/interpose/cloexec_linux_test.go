//go:build (amd64 || arm64) && !noffi

package interpose

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestEveryKindOfDescriptorGetsTheFlag(t *testing.T) {
	// The linker puts the imports in a different place for each.
	linkings := map[string]string{"lazy": "-Wl,-z,lazy", "read-only": "-Wl,-z,relro,-z,now", "no PLT": "-fno-plt"}
	for name, option := range linkings {
		t.Run(name, func(t *testing.T) {
			chosen, other := build(t, name+".so", option), build(t, "other.so", option)
			requireFlags(t, chosen, 0)
			if err := CloseOnExec(name + ".*"); err != nil {
				t.Fatal(err)
			}
			requireFlags(t, chosen, unix.FD_CLOEXEC)
			requireFlags(t, other, 0)
		})
	}
}

func build(t *testing.T, name, option string) ffi.Library {
	t.Helper()
	if os.Getenv("WEFT_TEST_EMULATOR") != "" && os.Getenv("CC") == "" {
		t.Skip("CC must name a compiler for the emulated processor")
	}
	file := filepath.Join(t.TempDir(), name)
	compiler := cmp.Or(os.Getenv("CC"), "cc")
	out, err := exec.Command(compiler, "-shared", "-fPIC", option, "-o", file, "testdata/opener.c").CombinedOutput()
	if err != nil {
		testproc.Skip(t, "it needs a C compiler: "+err.Error()+"\n"+string(out))
	}
	library, err := ffi.Open(file)
	if err != nil {
		t.Fatal(err)
	}
	return library
}

// requireFlags has the library open its descriptors, and checks the flags of each.
func requireFlags(t *testing.T, library ffi.Library, want int) {
	t.Helper()
	var fds [18]int32
	n := int32(library.Find("open_all").Call(uintptr(unsafe.Pointer(&fds))))
	if int(n) != len(fds) {
		t.Fatalf("the library opened %d descriptors, not %d", n, len(fds))
	}
	for i, fd := range fds {
		got, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if err != nil || got != want {
			t.Errorf("descriptor %d of the list has flags %d and error %v, want %d", i, got, err, want)
		}
		_ = unix.Close(int(fd))
	}
}
