package main

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/perftest"
	"github.com/weftcomm/weft/internal/config/units"
)

// This file has the types of the ib_ programs' flags.

// parseWhole reads a whole number as perftest does, which takes 0x10 and 020 for 16.
func parseWhole(text string, least, most int64) (int64, error) {
	n, err := strconv.ParseInt(text, 0, 64)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("it must be a whole number from %d to %d", least, most)
	}
	return n, nil
}

func (f *ibFlags) number(into *int, name, short string, least, most int64, usage string) {
	f.cmd.Flags().VarP(parsed("N", "", into, func(text string) (int, error) {
		n, err := parseWhole(text, least, most)
		return int(n), err
	}), name, short, usage)
}

func (f *ibFlags) seconds(into *time.Duration, name, short string, least int64, usage string) {
	f.cmd.Flags().VarP(parsed("SECONDS", "", into, func(text string) (time.Duration, error) {
		n, err := parseWhole(text, least, math.MaxInt32)
		return time.Duration(n) * time.Second, err
	}), name, short, usage)
}

func (f *ibFlags) amount(into *float64, name, short, usage string) {
	f.cmd.Flags().VarP(parsed("X", "", into, func(text string) (float64, error) {
		x, err := strconv.ParseFloat(text, 64)
		if err != nil || !(x >= 0) || math.IsInf(x, 0) {
			return 0, errors.New("it must be a number such as 12.5, or 0 for none")
		}
		return x, nil
	}), name, short, usage)
}

// ibChoice declares a flag that takes one of some words.
func ibChoice[T comparable](f *ibFlags, into *T, name, short string, words map[string]T, usage string) {
	all := slices.Sorted(maps.Keys(words))
	f.cmd.Flags().VarP(parsed(strings.Join(all, "/"), "", into, func(text string) (value T, _ error) {
		for word, v := range words {
			if strings.EqualFold(word, text) {
				return v, nil
			}
		}
		return value, fmt.Errorf("it must be one of %s", strings.Join(all, ", "))
	}), name, short, usage)
	complete := cobra.FixedCompletions(all, cobra.ShellCompDirectiveNoFileComp)
	_ = f.cmd.RegisterFlagCompletionFunc(name, complete) // The flag exists, so this cannot fail.
}

func parseIBSize(text string) (int, error) {
	n, err := parseWhole(text, 0, math.MaxInt64)
	size := int(n)
	if err != nil {
		size, err = units.ParseSize(text)
	}
	if err == nil && (size < 1 || size > perftest.MaxSize) {
		err = fmt.Errorf("it must be from 1 byte to %s", units.FormatSize(perftest.MaxSize))
	}
	return size, err
}

func parseFlowLabels(text string) (labels []uint32, _ error) {
	for part := range strings.SplitSeq(text, ",") {
		label, err := parseWhole(strings.TrimSpace(part), 0, 1<<20-1)
		if err != nil {
			return nil, err
		}
		labels = append(labels, uint32(label))
	}
	return labels, nil
}

func parseCounterNames(text string) ([]string, error) {
	names := strings.Split(text, ",")
	if slices.ContainsFunc(names, func(name string) bool { return !filepath.IsLocal(name) }) {
		return nil, errors.New("it must list files in the port's folder, such as " +
			"counters/port_xmit_data,hw_counters/out_of_buffer")
	}
	return names, nil
}

func parseSourceAddress(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(text)
	if err != nil {
		return address, errors.New("it must be an IPv4 or IPv6 address")
	}
	return address.Unmap(), nil
}

// parseGroup reads a multicast GID as perftest writes one, or as an IP address.
func parseGroup(text string) (netip.Addr, error) {
	group, err := netip.ParseAddr(text)
	if parts := strings.Split(text, ":"); len(parts) == 16 {
		var raw [16]byte
		err = nil
		for i, part := range parts {
			n, bad := parseWhole(part, 0, 255)
			raw[i], err = byte(n), errors.Join(err, bad)
		}
		group = netip.AddrFrom16(raw)
	}
	if group = group.Unmap(); err != nil || !group.IsMulticast() {
		return group, errors.New("it must be a multicast group, such as 239.1.2.3 or 255:21:0:0:0:0:0:0:0:0:0:0:0:0:0:1")
	}
	return group, nil
}
