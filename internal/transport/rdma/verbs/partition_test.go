package verbs

import "testing"

func TestBothSidesComeToOnePartition(t *testing.T) {
	for _, c := range []struct {
		a, b []uint16
		want uint16 // It is 0 if the two cannot talk.
	}{
		{[]uint16{0xffff}, []uint16{0x7fff}, 0x7fff},
		{[]uint16{0x7fff}, []uint16{0x7fff}, 0},
		{[]uint16{0x7fff, 0x8001}, []uint16{0x7fff, 0, 0, 0x8001}, 1},
		{[]uint16{0x8001, 0x8002}, []uint16{0x8002, 0x8001}, 1},
		{[]uint16{0xffff, 0x8003}, []uint16{0x8002, 0x8003}, 3},
		{[]uint16{0x8001}, []uint16{0x8002}, 0},
	} {
		read := func(table []uint16) partitions {
			p, err := readPartitions(len(table), func(i int) (uint16, error) { return table[i], nil }, 0)
			if err != nil {
				t.Fatal(err)
			}
			return p
		}
		for _, sides := range [][2][]uint16{{c.a, c.b}, {c.b, c.a}} {
			index, err := read(sides[0]).indexFor(read(sides[1]))
			if (err != nil) != (c.want == 0) || err == nil && sides[0][index]&^FullMember != c.want {
				t.Errorf("%#x takes the index %d, with the error %v", sides, index, err)
			}
		}
	}
}
