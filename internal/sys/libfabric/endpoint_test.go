package libfabric

import "testing"

func TestAddressOfAnotherKindIsRefused(t *testing.T) {
	const opaque = 20
	for _, c := range []struct {
		format uint32
		name   string
		good   bool
	}{
		{formatSocket, "\x02\x00peer", true},
		{formatSocket, "\x63\x00peer", false},
		{formatSocket, "\x02\x00pee", false},
		{formatSocket, "", false},
		{opaque, "\x63\x00peer", true},
		{opaque, "\x02\x00peers", false},
		{formatString, "fi_shm://1234", true},
	} {
		if err := checkName(c.format, []byte("\x02\x00self"), []byte(c.name)); (err == nil) != c.good {
			t.Errorf("format %d, address %q: the error is %v", c.format, c.name, err)
		}
	}
}
