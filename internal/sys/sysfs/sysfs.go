// Package sysfs reads the small files in which Linux describes a host, under /sys and /proc.
package sysfs

import (
	"io"
	"io/fs"
	"math/big"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Root is a host's root file system. Its methods take the parts of a path, and treat a file that cannot be read
// as empty.
type Root struct{ fs.FS }

// maxFile is how much of a file is read.
const maxFile = 64 << 10

// Bytes returns a file's contents.
func (r Root) Bytes(name ...string) []byte {
	file, err := r.Open(path.Join(name...))
	if err != nil {
		return nil
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, maxFile))
	return content
}

// Text returns a file's contents without the space around them.
func (r Root) Text(name ...string) string { return strings.TrimSpace(string(r.Bytes(name...))) }

// Number returns the decimal number that a file holds, or else fallback.
func (r Root) Number(fallback int, name ...string) int {
	if n, err := strconv.Atoi(r.Text(name...)); err == nil {
		return n
	}
	return fallback
}

// Has reports whether a file exists.
func (r Root) Has(name ...string) bool {
	_, err := fs.Stat(r.FS, path.Join(name...))
	return err == nil
}

// Link returns the target of a symbolic link.
func (r Root) Link(name ...string) string {
	target, _ := fs.ReadLink(r.FS, path.Join(name...))
	return target
}

// Names lists a folder, in order.
func (r Root) Names(dir ...string) (names []string) {
	entries, _ := fs.ReadDir(r.FS, path.Join(dir...))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// Numbers lists, in order, the numbers that follow prefix in a folder's names.
func (r Root) Numbers(prefix string, dir ...string) (all []int) {
	for _, name := range r.Names(dir...) {
		if n, err := strconv.Atoi(strings.TrimPrefix(name, prefix)); err == nil {
			all = append(all, n)
		}
	}
	slices.Sort(all)
	return all
}

// After returns the rest of the first line that begins with key.
func After(text, key string) string {
	_, rest, _ := strings.Cut("\n"+text, "\n"+key)
	rest, _, _ = strings.Cut(rest, "\n")
	return strings.TrimSpace(rest)
}

// Mask parses the kernel's hexadecimal sets, such as "ff,00000000". It returns nil if it cannot.
func Mask(text string) *big.Int {
	m, _ := new(big.Int).SetString(strings.ReplaceAll(text, ",", ""), 16)
	return m
}
