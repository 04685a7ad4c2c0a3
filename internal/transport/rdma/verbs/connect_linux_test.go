package verbs

import (
	"encoding/json"
	"io"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/wire"
)

func TestAnOfferFitsInARecord(t *testing.T) {
	many := slices.Repeat(host("a=2001:db8:1111:2222:3333:4444:5555:6666/64"), 100)
	for i := range many {
		many[i].Keys, many[i].Bus, many[i].Order = slices.Repeat([]uint16{0xffff}, maxPartitions), "0000:01:00.0", 99-i
	}
	kept := offered(many)
	text, _ := json.Marshal(token{Addresses: kept, Rails: 8})
	if err := wire.WriteRecord(io.Discard, wire.Record{Token: text}); err != nil || len(kept) < 32 || kept[0].Order != 0 {
		t.Errorf("%d addresses are offered, with the error %v", len(kept), err)
	}
}
