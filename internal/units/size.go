// Package units reads and writes sizes as people do.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

const prefixes = "KMGT"

// ParseSize reads a number of bytes, such as 4096, 64k, 64KB or 1MiB. Every
// suffix is a power of 1024.
func ParseSize(text string) (int, error) {
	s := strings.ToUpper(strings.TrimSpace(text))
	suffix := strings.TrimLeft(s, "0123456789")
	digits := s[:len(s)-len(suffix)]
	suffix = strings.TrimSuffix(strings.TrimSpace(suffix), "B")
	shift := 0
	if suffix != "" {
		shift = 10 * (1 + strings.IndexByte(prefixes, suffix[0]))
	}
	if digits == "" || suffix != "" && (shift == 0 || suffix[1:] != "" && suffix[1:] != "I") {
		return 0, fmt.Errorf("%q is not a size such as 4096, 64k or 1MiB", text)
	}
	n, err := strconv.Atoi(digits)
	if err != nil || n > math.MaxInt>>shift {
		return 0, fmt.Errorf("the size %q is too large", text)
	}
	return n << shift, nil
}

// FormatSize writes n in the largest unit that divides it.
func FormatSize(n int) string {
	unit := "B"
	for i := 0; i < len(prefixes) && n != 0 && n%1024 == 0; i++ {
		n, unit = n/1024, prefixes[i:i+1]+"iB"
	}
	return strconv.Itoa(n) + " " + unit
}
