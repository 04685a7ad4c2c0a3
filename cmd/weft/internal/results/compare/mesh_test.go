package compare

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// meshOf returns a mesh with a rank on each of the hosts. Its pairs are alike, until change has had each.
func meshOf(hosts string, change func(*results.MeshPair)) File {
	m := &results.Mesh{Pattern: "one_way", By: "rank", LatencySize: 8, BandwidthSize: 1 << 20}
	m.Hosts = strings.Fields(hosts)
	for from := range m.Hosts {
		for to := range m.Hosts {
			p := results.MeshPair{From: from, To: to, Transport: "verbs", Status: "ok", Bandwidth: new(1000.0)}
			p.Latency.P50 = new(2.0)
			if from != to {
				change(&p)
				m.Pairs = append(m.Pairs, p)
			}
		}
	}
	return File{"mesh", results.Stored{Mesh: m}}
}

func healthy(*results.MeshPair) {}

// at applies a change to the pairs of one rank.
func at(rank int, change func(*results.MeshPair)) func(*results.MeshPair) {
	return func(p *results.MeshPair) {
		if p.From == rank || p.To == rank {
			change(p)
		}
	}
}

func halve(p *results.MeshPair) { *p.Bandwidth /= 2 }

func TestMeshesAreComparedPairByPair(t *testing.T) {
	before, o := meshOf("a b c d", healthy), Options{Threshold: 5}
	toTCP := func(p *results.MeshPair) { p.Transport = "tcp" }
	says(t, Files(before, before, o), false, "mesh, 8 B: median latency in µs", "24 cases", "24 ok")
	says(t, Files(before, meshOf("a b c d", at(2, halve)), o), true, "6 regressions", "c → d       1,000         500")
	says(t, Files(before, meshOf("a b c d", halve), o), true, "12 regressions")
	says(t, Files(before, meshOf("a b c d", at(1, toTCP)), o), true, "fell back from verbs to tcp: a → b, b → a, b → c")
	says(t, Files(meshOf("a b c d", toTCP), before, o), false, "(tcp → verbs)")
	says(t, Files(before, meshOf("a b c", healthy), o), true, "not in the new file: a → d")
	says(t, Files(meshOf("a b c", healthy), before, o), false, "only in the new file: a → d")
	broken := meshOf("a b c d", at(3, func(p *results.MeshPair) { p.Status, p.Reason = "failed", "wrong\x1b data" }))
	says(t, Files(before, broken, o), true, `failed in the new file (wrong\x1b data): a → d`)
	says(t, Files(broken, broken, o), false, "12 cases")
	says(t, Files(before, meshOf("a b c d", halve), Options{Threshold: 5, Metric: &results.P50}), false, "12 ok")

	other := meshOf("a b c d", halve)
	other.Mesh.Pattern = "both_ways"
	says(t, Files(before, other, o), false, "mesh, both ways: only in the new file")

	large := strings.Repeat("a b c ", 4)
	says(t, Files(meshOf(large, healthy), meshOf(large, at(11, halve)), o), true, "c/3 → b/3", "worst 32 of 132 pairs")
}

func TestWithinAHostOnePairsLatencyMayJumpByChance(t *testing.T) {
	jump := func(to float64) func(*results.MeshPair) {
		return func(p *results.MeshPair) {
			if p.From == 1 && p.To == 2 {
				*p.Latency.P50 = to
			}
		}
	}
	before, o := meshOf("a a a a", healthy), Options{Threshold: 5}
	says(t, Files(before, meshOf("a a a a", jump(12)), o), false, "1 inconclusive")
	says(t, Files(before, meshOf("a a a a", jump(40)), o), true, "1 regression")
	says(t, Files(before, meshOf("a a a a", func(p *results.MeshPair) { *p.Latency.P50 = 3 }), o), true, "12 regressions")
	says(t, Files(meshOf("a b c d", healthy), meshOf("a b c d", jump(12)), o), true, "1 regression")
}

func TestWithinAHostOnePairsBandwidthMayHalveByChance(t *testing.T) {
	fall := func(to float64) func(*results.MeshPair) {
		return func(p *results.MeshPair) {
			if p.From == 1 && p.To == 2 {
				*p.Bandwidth = to
			}
		}
	}
	before, o := meshOf("a a a a", healthy), Options{Threshold: 5}
	says(t, Files(before, meshOf("a a a a", fall(500)), o), false, "1 inconclusive")
	says(t, Files(before, meshOf("a a a a", fall(300)), o), true, "1 regression")
	says(t, Files(before, meshOf("a a a a", halve), o), true, "12 regressions")
}

func TestRanksAreMatchedByHostWhereTheHostsAreTheSame(t *testing.T) {
	before, o := meshOf("a b c d", at(0, halve)), Options{Threshold: 5}
	says(t, Files(before, meshOf("d c b a", at(3, halve)), o), false, "24 ok")
	says(t, Files(before, meshOf("a b c x", at(0, halve)), o), false, "24 ok", "rank 0 → rank 3")
}

func TestAnIncastWithOtherSendersHasLostNothing(t *testing.T) {
	// Each rank receives from the next two, unless its incast has failed.
	incast := func(hosts string, failed int) File {
		f := meshOf(hosts, func(p *results.MeshPair) {
			if p.To == (p.From+1)%4 || p.To == failed {
				p.Bandwidth = nil
			}
		})
		f.Mesh.Pattern, f.Mesh.Senders = "incast", 2
		return f
	}
	before, o := incast("a b c d", -1), Options{Threshold: 5}
	says(t, Files(before, incast("d c b a", -1), o), false, "the new incast had other senders", "16 ok")
	says(t, Files(before, incast("a b c d", 0), o), true, "no bandwidth in the new file: b → a, c → a")
}

func TestACollapseOfAnIncastIsARegressionThoughItsPairsAreNotCompared(t *testing.T) {
	incast := func(first float64) File {
		f := meshOf("a b c d", healthy)
		f.Mesh.Pattern = "incast"
		for to, total := range []float64{first, 3000, 3000, 3000} {
			f.Mesh.Incasts = append(f.Mesh.Incasts, results.MeshIncast{To: to, Total: &total})
		}
		return f
	}
	says(t, Files(incast(3000), incast(3000), Options{Threshold: 5}), false, "28 ok")
	says(t, Files(incast(3000), incast(900), Options{Threshold: 5}), true, "all → a")
}

func TestAMeshByDeviceIsMatchedByDevice(t *testing.T) {
	byDevice := func(devices ...string) File {
		all := meshOf("a b c", healthy)
		all.Mesh.Pairs = nil
		for _, device := range devices {
			name, slow := strings.CutSuffix(device, " slow")
			all.Mesh.Pairs = slices.Concat(all.Mesh.Pairs, meshOf("a b c", func(p *results.MeshPair) {
				p.FromDevice, p.ToDevice = name, name
				if slow {
					halve(p)
				}
			}).Mesh.Pairs)
		}
		return all
	}
	before, o := byDevice("mlx5_0", "mlx5_1 slow"), Options{Threshold: 5}
	says(t, Files(before, byDevice("mlx5_1 slow", "mlx5_0"), o), false, "24 ok")
	says(t, Files(before, byDevice("mlx5_0 slow", "mlx5_1"), o), true, "6 regressions, 6 improvements")
	says(t, Files(before, byDevice("mlx5_0"), o), true, "not in the new file: a mlx5_1 → b mlx5_1")
}

func TestADeviceIsMatchedWhicheverRankDrivesIt(t *testing.T) {
	drivenBy := func(a, b int) File {
		f := meshOf("a a b b", func(p *results.MeshPair) { p.FromDevice, p.ToDevice = "mlx5_0", "mlx5_0" })
		f.Mesh.Pairs = slices.DeleteFunc(f.Mesh.Pairs, func(p results.MeshPair) bool {
			return min(p.From, p.To) != a || max(p.From, p.To) != b
		})
		return f
	}
	says(t, Files(drivenBy(0, 2), drivenBy(1, 3), Options{Threshold: 5}), false, "a mlx5_0 → b mlx5_0", "4 ok")
}

// The file is from the first release, which wrote no pattern, and no hosts in its pairs.
func TestAMeshFileOfVersion1MatchesALaterOne(t *testing.T) {
	const first = "../testdata/mesh-v1.json"
	text, err := os.ReadFile(first)
	if err != nil {
		t.Fatal(err)
	}
	read := func(path string) File {
		s, err := results.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return File{path, s}
	}
	for members, want := range map[[2]string]string{
		{`"pattern": "one_way",`, `"from_host": "node", "to_host": "node",`}: "4 ok",
		{`"pattern": "incast",`, ""}:                                         "mesh, incast: only in the new file",
		{`"by": "card",`, `"from_device": "rxe0:1", "to_device": "rxe0:1",`}: "mesh, by card: only in the new file",
	} {
		later := filepath.Join(t.TempDir(), "later.json")
		add := strings.NewReplacer(`"launcher":`, members[0]+`"launcher":`, `"from":`, members[1]+`"from":`)
		if err := os.WriteFile(later, []byte(add.Replace(string(text))), 0o600); err != nil {
			t.Fatal(err)
		}
		says(t, Files(read(first), read(later), Options{Threshold: 5}), false, want)
	}
}
