package cluster

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzRecord(f *testing.F) {
	f.Add(record{Kind: kindVerdict, Ranks: []int{1}, Why: "a\nb"}.encode())
	f.Add(record{Kind: kindHello, Rank: 1, Size: 2, Entry: "host 10.0.0.1 1 2"}.encode())
	f.Add(record{Kind: kindTable, Size: 2, Table: packTable([]string{"host - 1 2", ""})}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := readRecord(bytes.NewReader(data), maxFromRank)
		if err != nil {
			return
		}
		if strings.ContainsAny(r.Why, "\n\x1b") {
			t.Errorf("the reason %q is not one printable line", r.Why)
		}
		if e, err := parseEntry(r.Entry); err == nil {
			got, err := unpackTable(packTable([]string{"", r.Entry}), 2)
			if again, _ := got.entry(1); err != nil || again != e {
				t.Errorf("the entry %q comes out of a table as %v, %v", r.Entry, again, err)
			}
		}
		size := r.Size & 15
		if got, err := unpackTable(r.Table, size); err == nil {
			nameRanks(append(r.Ranks, size-1, size), got.host)
		}
	})
}
