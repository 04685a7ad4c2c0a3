package verbs

import (
	"bytes"
	"fmt"
	"path"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// This file reads what only sysfs says of a device.

const devicesDir = "sys/class/infiniband"

// DefaultTrafficClass is DSCP 26 with ECN, which lossless RoCE fabrics usually give their lossless queue.
const DefaultTrafficClass = 106

// PortTrafficClass returns the traffic class that the administrator has set for a RoCE port, if there is one.
// Only NVIDIA's own drivers have that setting.
func PortTrafficClass(root sysfs.Root, device string, port int) (class uint8, isSet bool) {
	text := root.Text(devicesDir, device, "tc", strconv.Itoa(port), "traffic_class")
	_, err := fmt.Sscanf(sysfs.After(text, "Global tclass="), "%d", &class)
	return class, err == nil
}

// ManagesSwitch reports whether a device only manages the NVSwitches of its host, as some do on HGX boards. It
// reads the card's vital product data, which is slow, and which only root may do.
func ManagesSwitch(root sysfs.Root, device string) bool {
	return root.Text(devicesDir, device, "ports/1/link_layer") == "InfiniBand" &&
		bytes.Contains(root.Bytes(devicesDir, device, "device/vpd"), []byte("SMDL=SW_MNG"))
}

func isOmniPath(root sysfs.Root, device string) bool {
	return path.Base(root.Link(devicesDir, device, "device/driver")) == "hfi1"
}

// portRate returns a port's rate in Gb/s, or 0 if sysfs does not give it. The exported ibv_query_port cannot
// tell 800 from 400.
func portRate(root sysfs.Root, device string, port int) (rate int) {
	_, _ = fmt.Sscanf(root.Text(devicesDir, device, "ports", strconv.Itoa(port), "rate"), "%d", &rate)
	return rate
}

// bondedLinks returns how many links the network interface of a GID bonds, or 0 if it is no bond.
func bondedLinks(root sysfs.Root, device string, port, gidIndex int) int {
	name := root.Text(devicesDir, device, "ports", strconv.Itoa(port), "gid_attrs/ndevs", strconv.Itoa(gidIndex))
	if name == "" || strings.HasPrefix(root.Text("sys/class/net", name, "bonding/mode"), "active-backup") {
		return 0
	}
	return len(strings.Fields(root.Text("sys/class/net", name, "bonding/slaves")))
}
