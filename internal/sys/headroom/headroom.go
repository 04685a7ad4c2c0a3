// Package headroom says whether the process can spare more descriptors, mappings and address space.
//
// The Go runtime dies when it cannot map memory for its heap or for a thread, and a program that cannot
// open a file is of little use. So Weft leaves a reserve under each of the process's limits, whoever has
// used the rest. All functions are safe for concurrent use, and cheap enough to call for each connection.
package headroom

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys"
)

// ErrLimit matches every error with which this package refuses a resource.
var ErrLimit = errors.New("limit exceeded")

// limitError names the limit that is near, and the cure.
type limitError string

func (r limitError) Error() string { return ErrLimit.Error() + ": " + string(r) }

func (limitError) Unwrap() error { return ErrLimit }

var shortages = []error{
	ErrLimit, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.ENOSPC, syscall.ETOOMANYREFS,
}

// IsShortage reports whether err comes from a lack of some resource, which may pass.
func IsShortage(err error) bool {
	return slices.ContainsFunc(shortages, func(shortage error) bool { return errors.Is(err, shortage) })
}

// Probe runs a transport's probe, and counts a shortage as success. A node disables a transport for good if its
// probe fails, whereas after a success each connection tries the transport again, and reports what stops it.
func Probe(probe func() error) error {
	err := probe()
	if IsShortage(err) {
		return nil
	}
	return err
}

var descriptors = gauge{
	measure: measureDescriptors,
	reserve: func(limit int) int { return min(max(limit/16, 32), limit/4) },
	explain: func(used, limit, reserve int) string {
		return fmt.Sprintf("the process has %d descriptors open, its limit on open files (RLIMIT_NOFILE) is %d, "+
			"and Weft leaves %d to the program; raise it with ulimit -n, or LimitNOFILE in a systemd unit",
			used, limit, reserve)
	},
}

// private has the first byte of each mapping from MapPrivate. The lock of mappings guards it.
var private = map[*byte]struct{}{}

var mappings = gauge{
	measure: measureMappings,
	reserve: func(limit int) int { return limit / 8 },
	explain: func(used, limit, reserve int) string {
		return fmt.Sprintf("the process may need %d mappings, its limit is %d, and Weft leaves %d to the program; "+
			"raise it with sysctl vm.max_map_count", used, limit, reserve)
	},
}

var addressSpace = gauge{
	measure: measureAddressSpace,
	// The Go heap grows by 64 MiB at a time, and asks for twice that to align it.
	reserve: func(limit int) int { return max(limit/8, 256<<20) },
	explain: func(used, limit, reserve int) string {
		cure := "raise RLIMIT_AS with ulimit -v, or LimitAS in a systemd unit"
		if limit == sys.AddressSpace() {
			cure = "the machine has no more, so close some regions"
		}
		return fmt.Sprintf("the process uses %d MiB of address space, its limit is %d MiB, "+
			"and Weft leaves %d MiB to the program; %s", used>>20, limit>>20, reserve>>20, cure)
	},
}

// Need says how much a caller depends on what it asks for.
type Need int

const (
	// Required is for what a connection or a call fails without.
	Required Need = iota

	// Optional is for what only makes something faster. It leaves twice the reserve,
	// so that it never uses up what is required.
	Optional
)

// Descriptors fails unless the process can spare n more descriptors, which the caller is about to open.
// Nothing needs to be given back.
func Descriptors(n int) error { return DescriptorsFor(Required, n) }

// DescriptorsFor is Descriptors for any Need.
func DescriptorsFor(need Need, n int) error {
	descriptors.Lock()
	defer descriptors.Unlock()
	return descriptors.take(n, need)
}

// crowdedMargin is more descriptors than callers that run at once have been granted and have yet to open.
const crowdedMargin = 1024

// ConfirmDescriptors fails if the reserve for need has been cut into. The caller must then close what it opened.
// A measurement misses what has been granted and is not open yet, so callers that run at once can be granted
// the same descriptors.
func ConfirmDescriptors(need Need) error {
	g := &descriptors
	g.Lock()
	defer g.Unlock()
	if g.last.limit-g.reserveFor(need)-g.last.used-g.taken < crowdedMargin {
		g.expires = 0
	}
	return g.take(0, need)
}

// Map calls mmap, which makes one mapping of size bytes, if the process can spare that.
// The mapping is freed with Unmap.
func Map(need Need, size int, mmap func() ([]byte, error)) ([]byte, error) {
	// The locks are held until the mapping exists, or a measurement could miss one that has been granted.
	mappings.Lock()
	defer mappings.Unlock()
	addressSpace.Lock()
	defer addressSpace.Unlock()

	if err := mappings.take(1, need); err != nil {
		return nil, err
	}
	if err := addressSpace.take(size, need); err != nil {
		mappings.give(1)
		return nil, err
	}
	memory, err := mmap()
	if err != nil {
		mappings.give(1)
		addressSpace.give(size)
	}
	return memory, err
}

// Memory fails unless the process can spare size bytes of addresses, which a library is about to map.
// Nothing needs to be given back.
func Memory(size int) error {
	_, err := Map(Required, size, func() ([]byte, error) { return nil, nil })
	return err
}

// MapPrivate is Map for zeroed memory that no other process shares.
func MapPrivate(size int) ([]byte, error) {
	return Map(Required, size, func() ([]byte, error) {
		memory, err := sys.MapPrivate(size)
		if err == nil {
			private[unsafe.SliceData(memory)] = struct{}{}
		}
		return memory, err
	})
}

// CreateShared is Map for sys.CreateShared. The caller has already called Descriptors for the file.
func CreateShared(size int, readOnly bool) (file int, memory []byte, err error) {
	file = -1
	memory, err = Map(Required, size, func() (memory []byte, err error) {
		file, memory, err = sys.CreateShared(size, readOnly)
		return memory, err
	})
	return file, memory, err
}

// MapShared is Map for sys.MapShared.
func MapShared(need Need, file, size int, writable bool) ([]byte, error) {
	return Map(need, size, func() ([]byte, error) { return sys.MapShared(file, size, writable) })
}

// Unmap frees a mapping from Map.
func Unmap(memory []byte) {
	// The gauges are updated first, and munmap runs without their locks, since freeing many pages takes long.
	mappings.Lock()
	mappings.give(1)
	delete(private, unsafe.SliceData(memory))
	mappings.Unlock()
	addressSpace.Lock()
	addressSpace.give(len(memory))
	addressSpace.Unlock()
	sys.Unmap(memory)
}
