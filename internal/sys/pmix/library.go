package pmix

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

type library struct {
	init, finalize, put, commit, fence, get, describe, calloc, free ffi.Func
}

func load() (*library, error) {
	opened, err := open()
	if err != nil {
		return nil, fmt.Errorf("libpmix cannot be opened (WEFT_LIBPMIX names its file): %w", err)
	}
	// Look the allocator up in the whole process, since a preloaded one replaces the C library's.
	const process ffi.Library = 0
	l := &library{calloc: process.Find("calloc"), free: process.Find("free")}
	for _, f := range []struct {
		at   *ffi.Func
		name string
	}{
		{&l.init, "PMIx_Init"}, {&l.finalize, "PMIx_Finalize"}, {&l.put, "PMIx_Put"},
		{&l.commit, "PMIx_Commit"}, {&l.fence, "PMIx_Fence_nb"}, {&l.get, "PMIx_Get"},
		{&l.describe, "PMIx_Error_string"},
	} {
		*f.at = opened.Find(f.name)
		if *f.at == 0 {
			return nil, fmt.Errorf("the library that was opened as libpmix has no %s (WEFT_LIBPMIX names its file)", f.name)
		}
	}
	return l, nil
}

func open() (ffi.Library, error) {
	if name := os.Getenv("WEFT_LIBPMIX"); name != "" {
		return ffi.Open(name)
	}
	opened, err := ffi.Open("libpmix.so.2")
	if err != nil {
		debian, _ := filepath.Glob("/usr/lib/*/pmix2/lib/libpmix.so.2") // The pattern is valid.
		for _, name := range debian {
			if other, err := ffi.Open(name); err == nil {
				return other, nil
			}
		}
	}
	return opened, err
}

func (l *library) failure(name string, result uintptr) error {
	if int32(result) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s", name, ffi.String(l.describe.Call(result)))
}
