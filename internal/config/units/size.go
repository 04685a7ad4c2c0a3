// Package units parses and formats sizes in bytes, such as 64k or 1 MiB.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

const prefixes = "KMGT"

// ParseSize reads a number of bytes, such as 4096, 64k, 64KB, 1MiB or 1.5G. Every suffix is a power of 1024. A
// fraction needs a suffix, since some people write a thousand as 1.000.
func ParseSize(text string) (int, error) {
	s := strings.ToUpper(strings.TrimSpace(text))
	suffix := strings.TrimLeft(s, "0123456789.")
	digits := s[:len(s)-len(suffix)]
	suffix = strings.TrimSuffix(strings.TrimSpace(suffix), "B")
	shift := 0
	if suffix != "" {
		shift = 10 * (1 + strings.IndexByte(prefixes, suffix[0]))
	}
	whole, fraction, point := strings.Cut(digits, ".")
	part, bad := strconv.ParseFloat("0."+fraction, 64)
	badSuffix := suffix != "" && (shift == 0 || suffix[1:] != "" && suffix[1:] != "I")
	if whole == "" || bad != nil || point && shift == 0 || badSuffix {
		return 0, fmt.Errorf("%q is not a size such as 4096, 64k or 1MiB", text)
	}
	n, err := strconv.Atoi(whole)
	if err != nil || n > math.MaxInt>>shift {
		return 0, fmt.Errorf("the size %q is too large", text)
	}
	part = math.Ldexp(part, shift)
	if part != math.Trunc(part) || int(part)>>shift != 0 {
		return 0, fmt.Errorf("the size %q is not a whole number of bytes", text)
	}
	return n<<shift + int(part), nil
}

// FormatSize writes n in the largest unit that divides it.
func FormatSize(n int) string {
	unit := "B"
	for i := 0; i < len(prefixes) && n != 0 && n%1024 == 0; i++ {
		n, unit = n/1024, prefixes[i:i+1]+"iB"
	}
	return strconv.Itoa(n) + " " + unit
}
