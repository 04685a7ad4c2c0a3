//go:build !noffi && !portable

package routes

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testhost"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/topology"
)

func TestMain(m *testing.M) { rig.Main(m) }

// These are the variables of testdata/cards.c, which describes them.
const (
	roce = iota
	silent
	narrow
	down
	table
	opens
	listings
	connects
	records
)

// library is loaded by the first test, and stays for the life of the process.
var (
	library     ffi.Library
	libraryFile string
)

// fabric is a host with eight cards, each beside a GPU. Only the queue pairs of one card reach each other.
type fabric struct {
	*rig.Rig
	host *testhost.Host
}

func newFabric(t *testing.T) *fabric {
	t.Helper()
	if library == 0 {
		file := filepath.Join(t.TempDir(), "cards.so")
		out, err := exec.Command("cc", "-shared", "-fPIC", "-pthread", "-o", file, "testdata/cards.c").CombinedOutput()
		if err == nil {
			library, err = ffi.Open(file)
		}
		if err != nil {
			testproc.Skip(t, fmt.Sprintf("it needs a C compiler and libibverbs's headers: %v\n%s", err, out))
		}
		libraryFile = file
	}
	t.Setenv("WEFT_LIBIBVERBS", libraryFile)
	t.Setenv("WEFT_DEVICES", "")
	self := topology.Self
	t.Cleanup(func() { topology.Self = self })
	f := &fabric{rig.New(t, "verbs"), testhost.New(8, 1, 1)}
	f.becomeRank(0)
	for variable := range records {
		f.set(variable, 0)
	}
	f.set(table, 0xffff)
	return f
}

func (f *fabric) becomeRank(rank int) {
	topology.Self = f.host.Process(fmt.Sprint("LOCAL_RANK=", rank))
}

func (f *fabric) set(variable int, value uint64) {
	library.Find("cards_set").Call(uintptr(variable), uintptr(value))
}

func (f *fabric) get(variable int) int { return int(library.Find("cards_get").Call(uintptr(variable))) }

// queuePair is how one was connected.
type queuePair struct{ card, class, level, keyIndex int }

// connected returns the queue pairs that have been connected since the last call.
func (f *fabric) connected() (all []queuePair) {
	for i := range f.get(connects) {
		r := f.get(records + i)
		all = append(all, queuePair{r & 0xff, r >> 8 & 0xff, r >> 16 & 0xff, r >> 24})
	}
	f.set(connects, 0)
	return all
}

// requireRails requires that an endpoint uses these devices, and that a message crosses.
func (f *fabric) requireRails(a, b *weft.Endpoint, want ...string) {
	f.Helper()
	for _, ep := range []*weft.Endpoint{a, b} {
		var got []string
		for _, rail := range ep.Path().Rails {
			if name, _, _ := strings.Cut(rail.Name, ":"); rail.Reason == "" {
				got = append(got, name)
			}
		}
		if !slices.Equal(got, want) {
			f.Fatalf("the path is %v, want it on %v", ep.Path(), want)
		}
	}
	f.Send(a, 1, 1, 100)
	f.Recv(b, 1, 1, 100)
}

// getNatively has the mover open its queue pairs, and returns them.
func (f *fabric) getNatively(a *weft.Endpoint, owner *weft.Node) []queuePair {
	f.Helper()
	region, err := owner.Allocate(rig.Large, rig.AllRights)
	f.OK(err)
	defer region.Close()
	remote, err := a.Attach(f.Ctx, region.Key())
	f.OK(err)
	f.OK(remote.Get(f.Ctx, 0, weft.Bytes(make([]byte, rig.Large))))
	return f.connected()
}
