//go:build (amd64 || arm64) && !noffi

package interpose

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// object is a shared library as it lies in memory.
type object struct {
	path     string
	base     uintptr
	segments []elf.Prog64
}

// phdrInfo mirrors the start of struct dl_phdr_info.
type phdrInfo struct {
	base, name uintptr
	segments   *elf.Prog64
	count      uint16
}

// listed collects the libraries that the callback of dl_iterate_phdr has seen. The mutex patching guards it.
var listed []object

// listOne returns the callback for dl_iterate_phdr. It is made once, since purego never frees a callback.
var listOne = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(info *phdrInfo, _, _ uintptr) uintptr {
		segments := slices.Clone(unsafe.Slice(info.segments, info.count))
		listed = append(listed, object{ffi.String(info.name), info.base, segments})
		return 0
	})
})

// loaded lists the process's libraries.
func loaded() []object {
	listed = nil
	ffi.Process.Find("dl_iterate_phdr").Call(listOne(), 0)
	return listed
}

// patching keeps one caller from write-protecting a page while another writes to it.
var patching sync.Mutex

// redirectAll is redirect for each loaded library whose file name matches one of the patterns.
func redirectAll(patterns []string, to map[string]uintptr) error {
	patching.Lock()
	defer patching.Unlock()
	for _, library := range loaded() {
		matches := func(pattern string) bool {
			match, _ := filepath.Match(pattern, filepath.Base(library.path)) // A bad pattern matches nothing.
			return match
		}
		if !slices.ContainsFunc(patterns, matches) {
			continue
		}
		if err := library.redirect(to); err != nil {
			return fmt.Errorf("%s: %w", library.path, err)
		}
	}
	return nil
}

// segment returns the addresses of the segment of that type, or zeros.
func (o object) segment(kind elf.ProgType) (start, end uintptr) {
	for _, s := range o.segments {
		if elf.ProgType(s.Type) == kind {
			return o.base + uintptr(s.Vaddr), o.base + uintptr(s.Vaddr+s.Memsz)
		}
	}
	return 0, 0
}

// redirect points the object's imports of the named functions at other addresses.
func (o object) redirect(to map[string]uintptr) error {
	dynamic := map[elf.DynTag]uintptr{}
	start, end := o.segment(elf.PT_DYNAMIC)
	for _, entry := range table[elf.Dyn64](start, end-start) {
		dynamic[elf.DynTag(entry.Tag)] = uintptr(entry.Val)
	}
	// glibc adds the base to the addresses in the dynamic section, and musl does not.
	address := func(tag elf.DynTag) uintptr {
		if dynamic[tag] < o.base {
			return o.base + dynamic[tag]
		}
		return dynamic[tag]
	}
	relocations := slices.Concat(
		table[elf.Rela64](address(elf.DT_JMPREL), dynamic[elf.DT_PLTRELSZ]),
		table[elf.Rela64](address(elf.DT_RELA), dynamic[elf.DT_RELASZ]), //nolint:misspell // It is ELF's name.
	)
	for _, r := range relocations {
		// The slot of an imported function holds just its address, whatever the relocation's type.
		symbol := ffi.At[elf.Sym64](address(elf.DT_SYMTAB) + uintptr(elf.R_SYM64(r.Info))*elf.Sym64Size)
		stub := to[ffi.String(address(elf.DT_STRTAB)+uintptr(symbol.Name))]
		if stub == 0 || elf.SectionIndex(symbol.Shndx) != elf.SHN_UNDEF {
			continue
		}
		if err := o.store(o.base+uintptr(r.Off), stub); err != nil {
			return err
		}
	}
	return nil
}

// table views size bytes of an object as a list.
func table[T any](start, size uintptr) []T {
	return unsafe.Slice(ffi.At[T](start), int(size)/ffi.Size[T]())
}

// store writes a slot of the global offset table, which the linker may have made read-only.
func (o object) store(slot, value uintptr) error {
	pageSize := uintptr(os.Getpagesize())
	start, end := o.segment(elf.PT_GNU_RELRO)
	// The linker rounds both ends of that segment down to a page.
	if slot < start&^(pageSize-1) || slot >= end&^(pageSize-1) {
		ffi.At[atomic.Uintptr](slot).Store(value)
		return nil
	}
	page := table[byte](slot&^(pageSize-1), pageSize)
	if err := unix.Mprotect(page, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		return os.NewSyscallError("mprotect", err)
	}
	ffi.At[atomic.Uintptr](slot).Store(value)
	return os.NewSyscallError("mprotect", unix.Mprotect(page, unix.PROT_READ))
}
