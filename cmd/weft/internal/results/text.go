package results

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// Printable escapes each character that would move the cursor, control a terminal or reverse the direction of
// text, as in \x1b. Text that comes from a file, such as a label or a host name, must pass through it.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Figure formats a measurement with commas between thousands. A value of 0.1 or more gets at least three
// significant digits.
func Figure(v float64) string {
	decimals := 0
	for limit := 100.0; v != 0 && v < limit && decimals < 3; limit /= 10 {
		decimals++
	}
	return Grouped(v, decimals)
}

// Grouped formats v with that many decimals, and with commas between thousands.
func Grouped(v float64, decimals int) string {
	return withCommas(strconv.FormatFloat(v, 'f', decimals, 64))
}

func whole(n int64) string { return withCommas(strconv.FormatInt(n, 10)) }

func withCommas(s string) string {
	digits, _, _ := strings.Cut(s, ".")
	for i := len(digits) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

// isFigure reports whether v could be a measurement: finite, and not negative.
func isFigure(v float64) bool { return v >= 0 && !math.IsInf(v, 1) }

// Count formats a number with a noun whose plural ends in "s".
func Count(n int, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return fmt.Sprintf("%d %ss", n, thing)
}

// joined lists the parts that are not empty.
func joined(separator string, parts ...string) string {
	var kept []string
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, separator)
}

// after puts a prefix before a value, unless there is no value.
func after(prefix, value string) string {
	if value == "" {
		return ""
	}
	return prefix + value
}
