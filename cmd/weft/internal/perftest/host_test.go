package perftest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

func TestRunIsBoundToItsDevicesNodeUnlessConfined(t *testing.T) {
	for _, c := range []struct {
		node, allowed string
		threads, want int
	}{
		{"1", "0-7", 1, 1}, {"1", "0-7", 4, 1}, {"1", "0-7", 5, Unset}, {"1", "0,1", 1, Unset},
		{"-1", "0-7", 1, Unset}, {"", "0-7", 1, Unset}, {"2", "0-7", 1, Unset},
	} {
		host := topology{sysfs.Root{FS: fstest.MapFS{
			"sys/class/infiniband/mlx5_3/device/numa_node": {Data: []byte(c.node + "\n")},
			"sys/devices/system/cpu/online":                {Data: []byte("0-7\n")},
			"sys/devices/system/node/node1/cpulist":        {Data: []byte("2-3,6-7\n")},
			"sys/devices/system/node/node2/cpulist":        {Data: []byte("\n")},
			"proc/self/status":                             {Data: []byte("Cpus_allowed_list:\t" + c.allowed + "\n")},
		}}}
		if got := host.nodeFor("mlx5_3", c.threads); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestCPULists(t *testing.T) {
	for text, want := range map[string][]int{
		"3": {3}, "8, 0-2,1": {0, 1, 2, 8}, "": nil, "2-1": nil, "-1": nil, "0-1024": nil, "1,": nil, "1--2": nil,
	} {
		if got, err := ParseCPUList(text); !slices.Equal(got, want) || (err == nil) != (want != nil) {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
}

func TestPCIAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"00000000:3B:00.0": "0000:3b:00.0", "3b:00.0": "0000:3b:00.0", "0009:01:00": "0009:01:00.0",
		"0": "", "0000:3b:00.0x": "", "a:b:c:d.0": "",
	} {
		if got, err := ParsePCIAddress(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q, %v", text, got, err)
		}
	}
}

func TestPayloadFiles(t *testing.T) {
	for text, want := range map[string]string{
		"0x64636261,0x68676665\n":                  "abcdefgh",
		"\xff\xfe0\x00x\x006\x001\x00\r\x00\n\x00": "a\x00\x00\x00",
		"0x64636261,64636261":                      `word 2 is "64636261"`,
		"0x100000000":                              "word 1",
		"\n":                                       "no words",
		"\x1b[2J" + strings.Repeat("x", 100) + ",0x00000000": `"\x1b[2Jxxxxxxxxxxxxxxxx",`,
	} {
		name := filepath.Join(t.TempDir(), "payload")
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := readPayload(name)
		if err == nil && string(got) != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %q, %v", text, got, err)
		}
	}
}
