//go:build (amd64 || arm64) && !noffi

package interpose

import (
	"fmt"
	"sync"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// redirects is in the order of the stubs in the assembly files.
var redirects = [...]struct{ imported, target string }{
	{"socket", "socket"},
	{"socketpair", "socketpair"},
	{"accept", "accept4"},
	{"accept4", "accept4"},
	{"epoll_create", "epoll_create1"},
	{"epoll_create1", "epoll_create1"},
	{"pipe", "pipe2"},
	{"pipe2", "pipe2"},
	{"eventfd", "eventfd"},
	{"open", "open"},
	{"open64", "open"},
	{"fopen", "fopen"},
	{"fopen64", "fopen"},
}

var (
	stubs   [len(redirects)]uintptr  // The assembly files fill it in.
	targets [len(redirects)]ffi.Func // Each stub jumps to its entry here.
)

// stubFor gives the address of the stub that stands in for an imported function.
var stubFor = sync.OnceValue(func() map[string]uintptr {
	byName := map[string]uintptr{}
	for i, r := range redirects {
		targets[i] = ffi.Process.Find(r.target)
		byName[r.imported] = stubs[i]
	}
	return byName
})

// CloseOnExec redirects the imports of each loaded library whose file name matches one of the patterns, which are
// those of filepath.Match. Those libraries must stay loaded. Repeating the call does no harm.
func CloseOnExec(patterns ...string) error {
	if err := redirectAll(patterns, stubFor()); err != nil {
		return fmt.Errorf("keeping a library's descriptors from child processes: %w", err)
	}
	return nil
}
