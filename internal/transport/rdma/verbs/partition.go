package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// FullMember is the bit of a partition key that grants full membership. Two limited members cannot talk.
const FullMember = 0x8000

// maxPartitions bounds the partition keys that an address offers.
const maxPartitions = 8

// partitions is the part of an InfiniBand port's table of partition keys that may be used, best first. The two
// sides compare keys, since one key may have a different index on each.
type partitions struct {
	Keys    []uint16 `json:"keys,omitempty"`
	indexes []uint16
}

// readPartitions reads a table of that size with query. It returns the keys with full membership and then the
// others, each in the table's order. Unless wanted is 0, it returns only that partition's.
func readPartitions(size int, query func(index int) (uint16, error), wanted uint16) (p partitions, err error) {
	full := 0
	for index := range size {
		key, err := query(index)
		if err != nil {
			return partitions{}, err
		}
		name := key &^ FullMember
		if name == 0 && full > 0 {
			break // Each query may be a command to the firmware, and the rest of the table is seldom used.
		}
		if name == 0 || wanted != 0 && name != wanted&^FullMember {
			continue
		}
		at := len(p.Keys)
		if key&FullMember != 0 {
			at = full
			full++
		}
		p.Keys = slices.Insert(p.Keys, at, key)
		p.indexes = slices.Insert(p.indexes, at, uint16(index))
	}
	switch n := min(len(p.Keys), maxPartitions); {
	case n == 0 && wanted != 0:
		return p, fmt.Errorf("it is not in the partition %#04x of Config.PartitionKey or WEFT_PARTITION_KEY", wanted)
	case n == 0 && size > 0:
		return p, errors.New("the subnet manager has put it in no partition")
	default:
		return partitions{p.Keys[:n], p.indexes[:n]}, nil
	}
}

// UsableKeys returns the keys that a port with this table would offer, best first. wanted is Config.PartitionKey.
func UsableKeys(table []uint16, wanted uint16) ([]uint16, error) {
	p, err := readPartitions(len(table), func(index int) (uint16, error) { return table[index], nil }, wanted)
	return p.Keys, err
}

// shared returns the position in p.Keys of the partition to use with a peer, and whether there is one. Both sides
// come to the same partition. A port with no keys, such as a RoCE port, uses the first entry of its table.
func (p partitions) shared(peer partitions) (position int, found bool) {
	if len(p.Keys) == 0 || len(peer.Keys) == 0 {
		return 0, true
	}
	var bestSum int
	for i, mine := range p.Keys {
		for j, theirs := range peer.Keys[:min(len(peer.Keys), maxPartitions)] {
			if (mine^theirs)&^FullMember != 0 || (mine|theirs)&FullMember == 0 {
				continue
			}
			if !found || cmp.Or(i+j-bestSum, cmp.Compare(mine|FullMember, p.Keys[position]|FullMember)) < 0 {
				position, bestSum, found = i, i+j, true
			}
		}
	}
	return position, found
}

// indexFor returns the index in the port's table of the partition to use with a peer.
func (p partitions) indexFor(peer partitions) (uint16, error) {
	position, found := p.shared(peer)
	switch {
	case !found:
		return 0, p.mismatch(peer)
	case len(p.indexes) == 0:
		return 0, nil
	}
	return p.indexes[position], nil
}

func (p partitions) mismatch(peer partitions) error {
	return fmt.Errorf("the two ports share no partition in which either is a full member: "+
		"this side's keys are %#04x, and the peer's %#04x", p.Keys, peer.Keys[:min(len(peer.Keys), maxPartitions)])
}
