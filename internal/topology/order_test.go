package topology_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testhost"
	"github.com/weftcomm/weft/internal/topology"
)

func indexes(order []topology.Card) (all []int) {
	for _, c := range order {
		all = append(all, c.Index)
	}
	return all
}

func TestEightRanksTakeEightCards(t *testing.T) {
	masks := []string{"00000000,0000000f", "0000000f,00000000"}
	for _, c := range []struct {
		what string
		host *testhost.Host
		node func(rank int) int // This gives the NUMA node to which a rank is bound.
	}{
		{"a switch for each GPU", testhost.New(8, 1, 1), nil},
		{"two GPUs on each switch", testhost.New(4, 2, 2), nil},
		{"no GPUs", testhost.New(8, 0, 1), nil},
		{"bound in blocks", testhost.New(8, 0, 1), func(rank int) int { return rank / 4 }},
		{"bound in turn", testhost.New(8, 0, 1), func(rank int) int { return rank % 2 }},
		{"cards that are not on the bus", &testhost.Host{Cards: make([]string, 8)}, nil},
	} {
		for width := 1; width <= 8; width++ {
			taken := map[int]bool{}
			for rank := range 8 {
				if c.node != nil {
					c.host.Set("proc/self/status", "Cpus_allowed:\t"+masks[c.node(rank)])
				}
				first := c.host.Process(fmt.Sprint("SLURM_LOCALID=", rank)).Order(c.host.Cards, width)[0]
				taken[first.Index] = true
				if len(c.host.GPUs) > 0 && !first.Distance.SharesSwitch() || c.node != nil && first.Index/4 != c.node(rank) {
					t.Errorf("%s: rank %d took the far card %+v", c.what, rank, first)
				}
			}
			if len(taken) != 8 {
				t.Errorf("%s, %d cards each: the first cards are %v", c.what, width, taken)
			}
		}
	}
}

func TestRanksShareNoCardIfThereAreEnough(t *testing.T) {
	h, taken := testhost.New(4, 2, 8), map[int]bool{}
	for rank := range 8 {
		p := h.Process("LOCAL_RANK=0")
		p.SetLocalRank(rank)
		for _, c := range p.Order(h.Cards, 4)[:4] {
			taken[c.Index] = c.Index/8 == rank/2
		}
	}
	for i := range 32 {
		if !taken[i] {
			t.Errorf("no rank near card %d took it", i)
		}
	}
}

func TestAProcessIsPlacedAtItsGPU(t *testing.T) {
	for want, environ := range map[int][]string{
		1: {"LOCAL_RANK=1", "SLURM_LOCALID=0"},
		2: {"LOCAL_RANK=x", "OMPI_COMM_WORLD_LOCAL_RANK=10"},
		3: {"CUDA_VISIBLE_DEVICES=3"},
		4: {"CUDA_VISIBLE_DEVICES=4,9,1", "LOCAL_RANK=1"},
		5: {"CUDA_VISIBLE_DEVICES=GPU-5abc", "LOCAL_RANK=0"},
		6: {"CUDA_VISIBLE_DEVICES=7,6", "MPI_LOCALRANKID=1"},
	} {
		h := testhost.New(8, 1, 1)
		p := h.Process(environ...)
		if got := p.Order(h.Cards, 1); got[0].Index != want || !got[0].Distance.SharesSwitch() {
			t.Errorf("%v gave %v", environ, got)
		}
		p.NoteGPU(h.GPUs[7])
		got := p.Order(h.Cards, 1)
		if got[0].Index != 7 || got[3].Distance != topology.SameNode || !got[4].Distance.CrossesSockets() {
			t.Errorf("%v with GPU 7 open gave %v", environ, got)
		}
	}
}

func TestCUDANumbersOnlyTheGPUsThatMayBeOpened(t *testing.T) {
	h := testhost.New(4, 2, 2)
	for n := range 5 {
		delete(h.MapFS, fmt.Sprint("dev/nvidia", n))
	}
	got := indexes(h.Process("CUDA_VISIBLE_DEVICES=0", "LOCAL_RANK=0").Order(h.Cards, 1))
	if got[0]/2 != 2 || got[1]/2 != 2 {
		t.Errorf("GPU 5 gave %v", got)
	}
}

func TestAProcessWithNoRankKeepsItsOrder(t *testing.T) {
	h := testhost.New(8, 1, 1)
	p := h.Process("CUDA_VISIBLE_DEVICES=")
	first := p.Order(h.Cards, 2)
	sorted := slices.Sorted(slices.Values(indexes(first)))
	if !slices.Equal(first, p.Order(h.Cards, 2)) || fmt.Sprint(sorted) != "[0 1 2 3 4 5 6 7]" {
		t.Errorf("got %v, and then %v", first, p.Order(h.Cards, 2))
	}
	if first[0].Distance != topology.SameNode || first[7].Distance != topology.SameNode {
		t.Errorf("a process that may run anywhere is not as near to every card: %v", first)
	}
}
