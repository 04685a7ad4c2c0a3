package mapped

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/sys"
)

func TestViewsStayWithinTheirQuotas(t *testing.T) {
	const (
		each  = 64
		peers = maxOfAll / maxOfPeer
		size  = maxOfPeer/each - headerSize
	)
	file, whole, err := sys.CreateShared(headerSize+size, false)
	if err != nil {
		t.Fatal(err)
	}
	sys.Unmap(whole)
	defer sys.Close(file)
	refused := func(q *Quota, size int, reason string) {
		t.Helper()
		if _, err := Open(file, size, true, q); err == nil || !strings.Contains(err.Error(), reason) {
			t.Fatalf("got %v, want %q", err, reason)
		}
	}
	var quotas [peers + 1]Quota
	for range 2 { // The second round needs all that the first gave back.
		var views []*View
		for peer := range peers {
			q := &quotas[peer]
			refused(q, size-1, "bytes, not")
			for range each {
				v, err := Open(file, size, true, q)
				if err != nil {
					t.Fatal(err)
				}
				views = append(views, v)
			}
			refused(q, size, "maps at most")
		}
		refused(&quotas[peers], size, "maps at most")
		for _, v := range views {
			v.Close()
		}
		AwaitUnmaps()
	}
}
