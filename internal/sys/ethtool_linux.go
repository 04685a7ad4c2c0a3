package sys

import (
	"encoding/binary"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// The kernel may write as many statistics as there are at that moment, whatever it is told, and an interface
	// gains some with each queue. So the buffers have room for spareStatistics more than were counted.
	spareStatistics = 1 << 16

	statisticsSet  = 1  // This is ETH_SS_STATS.
	statisticName  = 32 // This is ETH_GSTRING_LEN.
	stringsHeader  = 12 // A struct ethtool_gstrings has a command, a set and a count.
	countersHeader = 8  // A struct ethtool_stats has a command and a count.
)

// InterfaceStatistics returns the statistics of a network interface's driver, as ethtool -S shows them.
func InterfaceStatistics(name string) (map[string]uint64, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer Close(socket)
	driver, err := unix.IoctlGetEthtoolDrvinfo(socket, name)
	if err != nil {
		return nil, os.NewSyscallError("ioctl SIOCETHTOOL", err)
	}
	room := int(driver.N_stats) + spareStatistics
	names := make([]byte, stringsHeader+room*statisticName)
	binary.NativeEndian.PutUint32(names[4:], statisticsSet)
	if err := ethtool(socket, name, unix.ETHTOOL_GSTRINGS, names); err != nil {
		return nil, err
	}
	values := make([]byte, countersHeader+room*8)
	if err := ethtool(socket, name, unix.ETHTOOL_GSTATS, values); err != nil {
		return nil, err
	}
	count := binary.NativeEndian.Uint32(names[8:])
	if count != binary.NativeEndian.Uint32(values[4:]) { // The interface has just been set up anew.
		return nil, os.NewSyscallError("ioctl SIOCETHTOOL", unix.EAGAIN)
	}
	statistics := map[string]uint64{}
	for i := range int(count) {
		key := unix.ByteSliceToString(names[stringsHeader+i*statisticName:][:statisticName])
		statistics[key] = binary.NativeEndian.Uint64(values[countersHeader+i*8:])
	}
	return statistics, nil
}

// ethtool runs a command whose structure is in data.
func ethtool(socket int, name string, command uint32, data []byte) error {
	binary.NativeEndian.PutUint32(data, command)
	request := struct { // This is a struct ifreq.
		name [unix.IFNAMSIZ]byte
		data *byte
		_    [16]byte
	}{data: &data[0]}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	runtime.KeepAlive(data)
	if errno != 0 {
		return os.NewSyscallError("ioctl SIOCETHTOOL", errno)
	}
	return nil
}
