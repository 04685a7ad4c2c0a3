package owner

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/headroom"
)

// openProc opens the kernel's lists of TCP sockets. They stay those of the calling thread's
// network namespace.
func openProc() (source, error) {
	v4, err := os.Open("/proc/thread-self/net/tcp")
	if err != nil {
		return nil, err
	}
	files := []*os.File{v4}
	release := func() {
		for _, file := range files {
			_ = file.Close() // It was only read.
		}
	}
	v6, err := os.Open("/proc/thread-self/net/tcp6")
	if err == nil {
		files = append(files, v6)
	} else if !errors.Is(err, fs.ErrNotExist) {
		release()
		return nil, err
	}
	read := func() (map[ends]uint32, error) {
		owners := map[ends]uint32{}
		for _, file := range files {
			err := readSockets(file, owners)
			if err != nil {
				return nil, err
			}
		}
		return owners, nil
	}
	return &table{read: read, release: release}, nil
}

// The columns of /proc/net/tcp.
const (
	localColumn  = 1
	remoteColumn = 2
	uidColumn    = 7
	inodeColumn  = 9
)

// readSockets adds the sockets that some process holds to owners.
func readSockets(file *os.File, owners map[ends]uint32) error {
	_, err := file.Seek(0, io.SeekStart)
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(file)
	lines.Scan() // The first has the headings.
	for lines.Scan() {
		columns := strings.Fields(lines.Text())
		if len(columns) <= inodeColumn || columns[inodeColumn] == "0" {
			continue
		}
		local, errLocal := parseEnd(columns[localColumn])
		remote, errRemote := parseEnd(columns[remoteColumn])
		uid, errUID := strconv.ParseUint(columns[uidColumn], 10, 32)
		err = cmp.Or(errLocal, errRemote, errUID)
		if err != nil {
			return fmt.Errorf("reading %s: %w", file.Name(), err)
		}
		owners[newEnds(local, remote)] = uint32(uid)
	}
	return lines.Err()
}

// parseEnd reads ADDRESS:PORT in hex. The address is printed as 32-bit words of the host's order.
func parseEnd(text string) (netip.AddrPort, error) {
	addressText, portText, _ := strings.Cut(text, ":")
	words, errAddress := hex.DecodeString(addressText)
	port, errPort := strconv.ParseUint(portText, 16, 16)
	var octets []byte
	for ; len(words) >= 4; words = words[4:] {
		octets = binary.NativeEndian.AppendUint32(octets, binary.BigEndian.Uint32(words))
	}
	address, ok := netip.AddrFromSlice(octets)
	if !ok || errAddress != nil || errPort != nil {
		return netip.AddrPort{}, fmt.Errorf("%q is no address", text)
	}
	return netip.AddrPortFrom(address, uint16(port)), nil
}

// defaultOverflowUID is the kernel's default for kernel.overflowuid.
const defaultOverflowUID = 65534

// unmappedUID returns the overflow user id, unless this user namespace names every user.
func unmappedUID() (*uint32, error) {
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	if headroom.IsShortage(err) {
		return nil, err
	}
	if strings.Join(strings.Fields(string(uidMap)), " ") == "0 0 4294967295" {
		return nil, nil //nolint:nilnil // Having none is no error.
	}
	setting, err := os.ReadFile("/proc/sys/kernel/overflowuid")
	if headroom.IsShortage(err) {
		return nil, err
	}
	overflow := uint32(defaultOverflowUID)
	_, _ = fmt.Sscan(string(setting), &overflow) // A sandbox may hide the setting.
	return &overflow, nil
}
