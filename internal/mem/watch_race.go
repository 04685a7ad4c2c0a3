//go:build race

package mem

import "unsafe"

// Watch is Load for a word that a peer's put may be overwriting together with other bytes. That is allowed,
// so the race detector must not see the load.
//
//go:norace
//go:noinline
func Watch(word []byte) uint64 {
	if len(word) == 4 {
		return uint64(*(*uint32)(unsafe.Pointer(&word[0])))
	}
	return *(*uint64)(unsafe.Pointer(&word[0]))
}
