package units

import "testing"

func TestSizes(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "8": 8, "8B": 8, "010": 10, "64k": 65536, "64KB": 65536, "64 KiB": 65536,
		"1mib": 1 << 20, "4G": 4 << 30, "1T": 1 << 40,
		"1.5M": 1536 << 10, "0.25 KiB": 256, "2.0g": 2 << 30,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v", text, got, err)
		}
	}
	malformed := []string{
		"", "k", "-1", "1.1k", "1.000", "1.2.5M", ".k", "8x", "8kk", "8iB", "8,16", "0x10", "1e3",
		"9999999T", "99999999999999999999",
	}
	for _, text := range malformed {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d", text, got)
		}
	}
	for n, want := range map[int]string{0: "0 B", 1025: "1025 B", 1536 << 10: "1536 KiB", 64 << 20: "64 MiB"} {
		if got := FormatSize(n); got != want {
			t.Errorf("FormatSize(%d) = %q", n, got)
		}
	}
}
