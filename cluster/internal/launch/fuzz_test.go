package launch

import (
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cluster/internal/launch/pmi"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// None of these variables makes Find connect to anything.
func FuzzVariables(f *testing.F) {
	launchers := []string{
		weft + "WEFT_RANK=3", weft + "JOB_COMPLETION_INDEX=2", torch + "LOCAL_WORLD_SIZE=1 TORCHELASTIC_USE_AGENT_STORE=True",
		"SLURM_STEP_NUM_TASKS=1 PMI_SIZE=1 WORLD_SIZE=1",
	}
	for launcher := range uint8(len(launchers)) {
		for which := range uint8(6) {
			for _, value := range []string{"2", "65535", "[::1]:7", "\x1b[2J"} {
				f.Add(launcher, which, value)
			}
		}
	}
	f.Fuzz(func(t *testing.T, launcher, which uint8, value string) {
		variables := launchers[int(launcher)%len(launchers)]
		setOnly(t, variables)
		entries := strings.Fields(variables)
		variable, _, _ := strings.Cut(entries[int(which)%len(entries)], "=")
		t.Setenv(variable, strings.ReplaceAll(value, "\x00", ""))
		p, err := Find(t.Context())
		testtext.Printable(t, err)
		if err != nil {
			return
		}
		if err := checkPlace(p.Rank, p.Size); err != nil || p.Store != nil {
			t.Fatalf("%s=%q gives %+v", variable, value, p)
		}
		if p.Launcher == "none" {
			return
		}
		testtext.Printable(t, p.Rendezvous)
		host, port, err := net.SplitHostPort(p.Rendezvous)
		if n, _ := strconv.ParseUint(port, 10, 16); err != nil || host == "" || n == 0 {
			t.Fatalf("%s=%q gives the rendezvous %q", variable, value, p.Rendezvous)
		}
	})
}

// The launcher's store holds the pieces of rank 0's value, and another rank's list of absent ranks.
func FuzzStore(f *testing.F) {
	f.Add("aG9zdDo3.", "1,3")
	f.Add("aG9 zdD o3 .", "39,2,2,-1,40,x")
	f.Add(strings.Repeat(strings.Repeat("A", 700)+" ", 2)+".", "")
	f.Fuzz(func(t *testing.T, pieces, list string) {
		s := newServer(40, nil)
		for i, piece := range strings.Split(pieces, " ") {
			s.store[pieceKey+strconv.Itoa(i)] = piece
		}
		s.store[absentName], s.store[arrivalName+"1"] = list, "1"
		// The server writes what it holds as it is, and a pipe has no room for a second line.
		if strings.ContainsAny(pieces+list, "\n"+hangUp) {
			return
		}
		value, err := s.connect(t, 1).get(t.Context())
		testtext.Printable(t, err)
		if err == nil && len(value) > maxValue {
			t.Fatalf("the value has %d bytes", len(value))
		}
		r := arrivals{s.connect(t, 1).client, 1, s.size}
		if _, err := r.client.Lookup(t.Context(), absentName); errors.Is(err, pmi.ErrRefused) {
			return // checkPublished would wait for a list.
		}
		absent := r.checkPublished(t.Context())
		wrong := func(rank int) bool { return rank < 0 || rank == 1 || rank >= s.size }
		if len(absent) > maxAbsent || !slices.IsSorted(absent) || slices.ContainsFunc(absent, wrong) {
			t.Fatalf("the list %q names %v", list, absent)
		}
	})
}
