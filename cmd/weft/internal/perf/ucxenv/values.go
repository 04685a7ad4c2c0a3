package ucxenv

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// converter turns a variable's value into that of Weft's. It returns "" for a value that leaves Weft its default,
// and an error that says what the value must be.
type converter func(value string) (string, error)

// forRC returns the variables that give a setting to UCX's RC transports, with the most specific first.
func forRC(setting string) (names []string) {
	for _, scope := range []string{"RC_MLX5_", "RC_VERBS_", "RC_", "IB_"} {
		names = append(names, prefix+scope+setting)
	}
	return names
}

// translateValues translates the variables that say how the chosen devices are used.
func (t *translator) translateValues(c choice) error {
	for _, v := range []struct {
		names   []string
		own     string
		convert converter
	}{
		{[]string{"UCX_MAX_RNDV_RAILS", "UCX_MAX_RNDV_LANES"}, "WEFT_RAILS", rails},
		{forRC("TRAFFIC_CLASS"), "WEFT_TRAFFIC_CLASS", number(0, 255)},
		{forRC("SL"), "WEFT_SERVICE_LEVEL", number(0, 15)},
		{forRC("PKEY"), "WEFT_PARTITION_KEY", number(1, 0xffff)},
		{[]string{"UCX_IB_PCI_RELAXED_ORDERING"}, "WEFT_RELAXED_ORDERING", yesOrNo("on", "off")},
	} {
		value, err := t.convert(v.own, v.convert, v.names...)
		if err != nil {
			return err
		}
		if value != "" {
			t.Variables[v.own] = value
		}
	}
	return cmp.Or(t.chooseDevices(c), t.chooseStaging(c))
}

// convert converts the first of the variables that is set, and returns "" if none is.
func (t *translator) convert(own string, convert converter, names ...string) (string, error) {
	for _, name := range names {
		if value, isSet := t.take(name, own); isSet && !strings.EqualFold(value, "auto") {
			converted, err := convert(strings.ToLower(value))
			if err != nil {
				return "", fmt.Errorf("%s=%q: it must be auto or %w", name, value, err)
			}
			return converted, nil
		}
	}
	return "", nil
}

// chooseDevices names the chosen ports, each with the GID index, unless they are all that Weft would use anyway.
func (t *translator) chooseDevices(c choice) error {
	const own = "WEFT_DEVICES"
	index, err := t.convert(own, number(0, 255), "UCX_IB_GID_INDEX")
	if err != nil || !c.hasRDMA() || t.userSets(own) || index == "" && c.allPorts {
		return err
	}
	var entries []string
	for _, p := range c.ports {
		entries = append(entries, strings.TrimSuffix(p.String()+":"+index, ":"))
	}
	t.Variables[own] = strings.Join(entries, ",")
	return nil
}

// chooseStaging has a GPU's memory pass through the host if no direct way is allowed. Weft has one setting for
// GPUDirect RDMA and CUDA IPC together.
func (t *translator) chooseStaging(c choice) error {
	const own = "WEFT_STAGE_GPU"
	gpuDirect, err := t.convert(own, yesOrNo("yes", "no"), "UCX_IB_GPU_DIRECT_RDMA")
	noIPC := !c.cudaIPC && c.has("shm")
	switch {
	case err != nil || t.userSets(own):
	case gpuDirect == "no" && c.hasRDMA(), noIPC && !c.hasRDMA():
		t.Variables[own] = "1"
	case noIPC:
		t.note("UCX_TLS leaves out cuda_ipc, but within a host Weft uses CUDA IPC unless %s=1.", own)
	}
	return err
}

func number(least, most int) converter {
	return func(value string) (string, error) {
		n, err := verbs.ParseField(value)
		if err != nil || n < least || n > most {
			return "", fmt.Errorf("a number from %d to %d", least, most)
		}
		return strconv.Itoa(n), nil
	}
}

// rails converts a most, which may lie above Weft's.
func rails(value string) (string, error) {
	n, err := strconv.Atoi(value)
	if value == "inf" {
		n, err = packet.MaxRails, nil
	}
	if err != nil || n < 1 {
		return "", fmt.Errorf("a number above 0, of which Weft uses up to %d", packet.MaxRails)
	}
	return strconv.Itoa(min(n, packet.MaxRails)), nil
}

func yesOrNo(yes, no string) converter {
	return func(value string) (string, error) {
		switch value {
		case "y", "yes", "on", "1":
			return yes, nil
		case "n", "no", "off", "0":
			return no, nil
		case "try", "maybe":
			return "", nil
		}
		return "", errYesOrNo
	}
}

var errYesOrNo = errors.New("yes, no or try")
