//go:build linux && (amd64 || arm64) && !noffi

package ffi

import (
	"errors"
	"syscall"
	"testing"
)

func TestOpenKeepsTheErrnoOfAShortage(t *testing.T) {
	var old syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &old); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: old.Max}); err != nil {
		t.Fatal(err)
	}
	_, short := Open("libm.so.6")
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &old); err != nil {
		t.Fatal(err)
	}
	if !errors.Is(short, syscall.EMFILE) {
		t.Fatalf("got %v, want EMFILE", short)
	}
}
