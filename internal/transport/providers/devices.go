package providers

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// NoDevice is the entry of Config.Devices that names no device. It lets a host have none of the other entries.
const NoDevice = "none"

// CheckDevices fails if the entries of Config.Devices name nothing that this host has. A device counts though its
// port is down or its library is missing, since that is a fault of the host and not of the setting. The error
// is the rest of a sentence that begins with the setting's name.
func CheckDevices(entries []string, permitted []transport.Provider) error {
	usesDevices := slices.ContainsFunc(permitted, func(p transport.Provider) bool { return p.Devices != nil })
	if len(entries) == 0 || !usesDevices || slices.Contains(entries, NoDevice) {
		return nil
	}
	found := kernelDevices()
	if found.hasAny(entries) {
		return nil
	}
	for _, p := range permitted {
		if p.Devices != nil {
			found.addUnknown(p.Devices())
		}
	}
	if found.hasAny(entries) {
		return nil
	}
	has := "which has no RDMA device"
	if len(found) > 0 {
		has = "which has " + found.String()
	}
	const format = "is %q, and names no device of this host, %s; " +
		"correct it, or add the entry %q if this host needs no RDMA"
	return fmt.Errorf(format, strings.Join(entries, ","), has, NoDevice)
}

type device struct {
	name  string
	ports []int // It is empty if they are not known.
}

type deviceList []device

// kernelDevices lists the devices that sysfs has.
func kernelDevices() (all deviceList) {
	root := topology.Self.Root()
	for _, class := range []string{"sys/class/infiniband", "sys/class/cxi"} {
		for _, name := range root.Names(class) {
			all = append(all, device{name, root.Numbers("", class, name, "ports")})
		}
	}
	return all
}

// addUnknown adds the names that the list lacks.
func (l *deviceList) addUnknown(names []string) {
	for _, name := range names {
		if !slices.ContainsFunc(*l, func(d device) bool { return d.name == name }) {
			*l = append(*l, device{name: name})
		}
	}
}

// hasAny reports whether some entry names a device, and a port that it has. A GID index is not looked up, since
// those come and go with the host's addresses.
func (l deviceList) hasAny(entries []string) bool {
	for _, entry := range entries {
		named, _ := verbs.ParseDevice(entry) // The caller has validated it.
		for _, d := range l {
			if d.name == named.Name && (named.Port < 0 || len(d.ports) == 0 || slices.Contains(d.ports, named.Port)) {
				return true
			}
		}
	}
	return false
}

// String lists each port as an entry would name it.
func (l deviceList) String() string {
	var names []string
	for _, d := range l {
		if len(d.ports) == 0 {
			names = append(names, d.name)
		}
		for _, port := range d.ports {
			names = append(names, fmt.Sprint(d.name, ":", port))
		}
	}
	return strings.Join(names, ", ")
}
