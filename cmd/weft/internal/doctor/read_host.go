package doctor

import (
	"fmt"
	"io"
	"io/fs"
	"math/big"
	"path"
	"slices"
	"strconv"
	"strings"
)

// readHost gathers the facts that come from files. What it cannot read stays unknown.
func readHost(root fs.FS, environ []string, goos string) *host {
	f, h := files{root}, &host{linux: goos == "linux", environ: environ}
	h.process = f.process(h)
	_, _ = fmt.Sscanf(f.text("proc/sys/kernel/osrelease"), "%d.%d", &h.kernel[0], &h.kernel[1])
	h.virtual = slices.Contains(strings.Fields(after(f.text("proc/cpuinfo"), "flags")), "hypervisor")
	h.peerMemory = f.has("sys/module/nvidia_peermem") || f.has("sys/kernel/mm/memory_peers/nv_mem")
	h.slingshot = len(f.names("sys/class/cxi")) > 0
	h.cards, h.distances = f.cards(), f.distances()
	h.pci, h.nvidia = f.bus(h.cards)
	h.nvidia = h.nvidia || f.has("proc/driver/nvidia/version") || f.has("dev/nvidiactl")
	return h
}

// files is a host's root file system. Its methods treat a file that cannot be read as empty.
type files struct{ fs.FS }

// maxFile is how much of a file is read.
const maxFile = 64 << 10

func (f files) bytes(name ...string) []byte {
	file, err := f.Open(path.Join(name...))
	if err != nil {
		return nil
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, maxFile))
	return content
}

func (f files) text(name ...string) string { return strings.TrimSpace(string(f.bytes(name...))) }

func (f files) number(fallback int, name ...string) int {
	if n, err := strconv.Atoi(f.text(name...)); err == nil {
		return n
	}
	return fallback
}

func (f files) has(name ...string) bool {
	_, err := fs.Stat(f.FS, path.Join(name...))
	return err == nil
}

func (f files) link(name ...string) string {
	target, _ := fs.ReadLink(f.FS, path.Join(name...))
	return target
}

func (f files) names(dir ...string) (names []string) {
	entries, _ := fs.ReadDir(f.FS, path.Join(dir...))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// numbers lists, in order, the numbers that follow prefix in a folder's names.
func (f files) numbers(prefix string, dir ...string) (all []int) {
	for _, name := range f.names(dir...) {
		if n, err := strconv.Atoi(strings.TrimPrefix(name, prefix)); err == nil {
			all = append(all, n)
		}
	}
	slices.Sort(all)
	return all
}

// after returns the rest of the first line that begins with key.
func after(text, key string) string {
	_, rest, _ := strings.Cut("\n"+text, "\n"+key)
	rest, _, _ = strings.Cut(rest, "\n")
	return strings.TrimSpace(rest)
}

// mask parses the kernel's hexadecimal sets, such as "ff,00000000". It returns nil if it cannot.
func mask(text string) *big.Int {
	m, _ := new(big.Int).SetString(strings.ReplaceAll(text, ",", ""), 16)
	return m
}
