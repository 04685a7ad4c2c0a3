package verbs

import (
	"math/bits"
	"testing"
)

func TestSecretBaseHas42RandomBitsAndKeepsItsPlaceInAHugePage(t *testing.T) {
	const address = 0x7f12_3456_789a
	var ones, zeros uint64
	for range 100 {
		base := secretBase(address)
		ones, zeros = ones|base, zeros|^base
	}
	if ones%(2<<20) != address%(2<<20) || bits.OnesCount64(ones&zeros) != 42 {
		t.Fatalf("the bits %#x are ever set, and %#x vary", ones, ones&zeros)
	}
}
