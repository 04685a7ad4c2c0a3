package results

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"
)

// Mesh is the part of a file of weft mesh that can be compared.
type Mesh struct {
	Pattern                    string // It is "one_way", "both_ways" or "incast".
	By                         string // It is "rank", "rail" or "card".
	Senders                    int    // The size of an incast, if that was limited.
	LatencySize, BandwidthSize int
	SendMemory, RecvMemory     string
	Findings                   int
	Hosts                      []string // The host of each rank, or "" for one that was absent.
	Pairs                      []MeshPair
	Incasts                    []MeshIncast
}

// MeshIncast is what all the senders of an incast brought to its receiver.
type MeshIncast struct {
	To       int      `json:"to"`
	ToDevice string   `json:"to_device"`
	Total    *float64 `json:"total_mib_s"`
}

// MeshPair is one direction between two ranks. In a run card by card it has a device at each end, and the two
// ranks have several pairs.
type MeshPair struct {
	From       int      `json:"from"`
	To         int      `json:"to"`
	FromDevice string   `json:"from_device"`
	ToDevice   string   `json:"to_device"`
	Transport  string   `json:"transport"`
	Latency    Latency  `json:"latency_us"`
	Bandwidth  *float64 `json:"bandwidth_mib_s"`
	Status     string   `json:"status"`
	Reason     string   `json:"reason"`
}

// meshFile has the members of a file of weft mesh that are read.
type meshFile struct {
	Time   time.Time `json:"time"`
	Config struct {
		Version       string   `json:"weft_version"`
		Command       []string `json:"command"`
		Pattern       string   `json:"pattern"`
		By            string   `json:"by"`
		Senders       int      `json:"senders"`
		LatencySize   int      `json:"latency_size"`
		BandwidthSize int      `json:"bandwidth_size"`
		SendMemory    string   `json:"send_memory"`
		RecvMemory    string   `json:"recv_memory"`
	} `json:"config"`
	Machine     Machine    `json:"machine"`
	Interrupted bool       `json:"interrupted"`
	Findings    []struct{} `json:"findings"`
	Ranks       []struct {
		Rank int    `json:"rank"`
		Host string `json:"host"`
	} `json:"ranks"`
	Pairs   []MeshPair   `json:"pairs"`
	Incasts []MeshIncast `json:"incasts"`
}

func decodeMesh(text []byte) (Stored, error) {
	var file meshFile
	if err := json.Unmarshal(text, &file); err != nil {
		return Stored{}, explainDecodeError(err)
	}
	c := file.Config
	m := &Mesh{
		Pattern: cmp.Or(c.Pattern, "one_way"), By: cmp.Or(c.By, "rank"), Senders: c.Senders,
		LatencySize: c.LatencySize, BandwidthSize: c.BandwidthSize,
		SendMemory: c.SendMemory, RecvMemory: c.RecvMemory,
		Findings: len(file.Findings), Hosts: make([]string, len(file.Ranks)), Pairs: file.Pairs, Incasts: file.Incasts,
	}
	isRank := func(rank int) bool { return rank >= 0 && rank < len(m.Hosts) }
	for _, r := range file.Ranks {
		if !isRank(r.Rank) {
			return Stored{}, fmt.Errorf(`its %d "ranks" include a rank %d`, len(m.Hosts), r.Rank)
		}
		m.Hosts[r.Rank] = r.Host
	}
	for i, p := range m.Pairs {
		if !isRank(p.From) || !isRank(p.To) {
			return Stored{}, fmt.Errorf(`pair %d: it is from rank %d to rank %d, and the file has %d "ranks"`,
				i+1, p.From, p.To, len(m.Hosts))
		}
		if err := (&Result{Latency: p.Latency, Bandwidth: p.Bandwidth}).checkFigures(); err != nil {
			return Stored{}, fmt.Errorf("pair %d: %w", i+1, err)
		}
	}
	for i, in := range m.Incasts {
		if !isRank(in.To) {
			return Stored{}, fmt.Errorf(`incast %d: it is into rank %d, and the file has %d "ranks"`, i+1, in.To, len(m.Hosts))
		}
		if err := (&Result{Bandwidth: in.Total}).checkFigures(); err != nil {
			return Stored{}, fmt.Errorf("incast %d: %w", i+1, err)
		}
	}
	d := Document{
		FormatVersion: FormatVersion, Time: file.Time, Machine: file.Machine,
		Config: Settings{Version: c.Version, Command: c.Command},
	}
	if file.Interrupted {
		d.Failure = "interrupted"
	}
	return Stored{Document: d, Mesh: m}, nil
}
