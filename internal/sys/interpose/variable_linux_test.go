//go:build (amd64 || arm64) && !noffi

package interpose

import (
	"os"
	"testing"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

func lookUp(library ffi.Library, name string) string {
	text := append([]byte(name), 0)
	return ffi.String(library.Find("look_up").Call(uintptr(unsafe.Pointer(&text[0]))))
}

func TestVariableReachesOneLibraryOnOneThreadDuringOneCall(t *testing.T) {
	chosen, other := build(t, "reader.so", "-Wl,-z,now"), build(t, "other.so", "-Wl,-z,now")
	if err := Getenv("reader.so"); err != nil {
		t.Fatal(err)
	}
	const name = "INTERPOSE_TEST"
	expect := func(what, got, want string) {
		t.Helper()
		if got != want {
			t.Errorf("%s: %q, want %q", what, got, want)
		}
	}
	v := NewVariable(name, "ours")
	hide := v.Show()
	expect("the library", lookUp(chosen, name), "ours")
	expect("a longer name", lookUp(chosen, name+"S"), "")
	expect("a shorter name", lookUp(chosen, name[:5]), "")
	expect("another variable", lookUp(chosen, "PATH"), os.Getenv("PATH"))
	expect("another library", lookUp(other, name), "")
	expect("what a child inherits", os.Getenv(name), "")
	elsewhere := make(chan string)
	go func() { elsewhere <- lookUp(chosen, name) }()
	expect("another thread", <-elsewhere, "")
	hide()
	expect("afterwards", lookUp(chosen, name), "")

	t.Setenv(name, "theirs")
	defer v.Show()()
	expect("the user's value", lookUp(chosen, name), "theirs")
	expect("Value", v.Value(), "theirs")
}

// This needs no C compiler, so it also runs where the processor is emulated.
func TestStubForGetenv(t *testing.T) {
	if err := Getenv(); err != nil {
		t.Fatal(err)
	}
	defer NewVariable("INTERPOSE_TEST", "ours").Show()()
	for name, want := range map[string]string{"INTERPOSE_TEST": "ours", "INTERPOSE": "", "PATH": os.Getenv("PATH")} {
		text := append([]byte(name), 0)
		if got := ffi.String(ffi.Func(getenvStub).Call(uintptr(unsafe.Pointer(&text[0])))); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}
