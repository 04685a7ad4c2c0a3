package control

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func FuzzRecord(f *testing.F) {
	f.Add(record{Kind: kindReport, Ranks: []int{1}, Why: "a\nb"}.encode())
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
			NameRanks(append(r.Ranks, size-1, size), got.host)
		}
	})
}

// Ranks of different releases must understand each other.
func TestWhatRanksSendIsFixed(t *testing.T) {
	e := entry{host: "h", ports: [nodeRoles]uint16{1, 2}}
	broadcast := Broadcast.WithSize(6).WithRoot(5)
	r := record{kindReport, 1, 2, e.String(), "j", []byte{3}, 4, broadcast, true, []int{7}, causeLost, "w",
		"", nil, ""}
	got := fmt.Sprintf("%q %s", r.encode(),
		fmt.Sprintln(kindHello, kindCallError, kindStatus, kindLeave, kindAdmitted, kindTable, kindPoll,
			causeLeft, causeWaited, uint64(Barrier>>60), uint64(AllGather>>60), uint64(Allocate>>60)))
	const want = `"\xa9\x00\x00\x00{\"kind\":\"verdict\",\"rank\":1,\"size\":2,\"entry\":\"h - 1 2\",` +
		`\"job\":\"j\",\"table\":\"Aw==\",\"entered\":4,\"call\":2305854004329971718,\"inside\":true,` +
		`\"ranks\":[7],\"cause\":\"lost\",\"why\":\"w\"}" ` +
		"hello complaint answer leave seat table poll left waited 1 3 4\n"
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	r = record{Kind: kindBanner, Run: "r", Addresses: []netip.Addr{netip.IPv6Loopback()}, HostID: "h"}
	got = fmt.Sprintf("%s %s", r.encode()[4:], kindLocal)
	if want := `{"kind":"banner","run":"r","addresses":["::1"],"host_id":"h"} local`; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
