package mesh

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	recordVersion = 2
	maxRecord     = 4 << 20 // An incast's reply describes up to MaxSenders ends.
	maxRises      = 1024    // A host reports no more counters.

	// tagRecord carries commands and replies. The tags of measurements lie above it.
	tagRecord weft.Tag = 0
)

// step is what a command asks for.
type step string

const (
	prepare   step = "prepare" // The rank allocates its buffers for the plan.
	idle      step = "idle"    // The rank only replies.
	connect   step = "connect"
	latency   step = "latency"
	bandwidth step = "bandwidth"
	flood     step = "flood"   // Several streams run at once.
	inspect   step = "inspect" // The rank reads its host's ports and counters again.
	leave     step = "leave"   // This is the one step with no reply.
)

// command is a record from rank 0 to a rank.
type command struct {
	Version int    `json:"version"`
	Serial  uint32 `json:"serial"` // This keeps the messages of a failed step out of later ones.
	Step    step   `json:"step"`

	// These are for prepare. Local counts the lower ranks on the same host.
	Plan  *Plan `json:"plan,omitempty"`
	Local int   `json:"local,omitempty"`

	// These are for a step on a link. The side that leads sends first, and holds the clock.
	Peer  int  `json:"peer,omitempty"`
	Leads bool `json:"leads,omitempty"`

	// In a run that goes card by card, these are the ports of the rank and of its peer.
	Port     string `json:"port,omitempty"`
	PeerPort string `json:"peer_port,omitempty"`

	Flood *floodOrder `json:"flood,omitempty"`
}

// peer is a rank, and in a run that goes card by card, one of its ports.
type peer struct {
	Rank int    `json:"rank"`
	Port string `json:"port,omitempty"`
}

// check validates a command for the rank that received it, in a job of this size.
func (cmd command) check(rank, size int) error {
	if cmd.Version != recordVersion {
		return fmt.Errorf("it speaks version %d of weft mesh's protocol, and this rank %d", cmd.Version, recordVersion)
	}
	var peers []peer
	switch cmd.Step {
	case idle, inspect, leave:
	case prepare:
		if cmd.Plan == nil || cmd.Local < 0 || cmd.Local >= size {
			return errors.New("its order to prepare is malformed")
		}
		return cmd.Plan.Check()
	case connect, latency, bandwidth:
		peers = []peer{{Rank: cmd.Peer}}
	case flood:
		f := cmd.Flood
		if f == nil || f.Duration < 0 || f.Duration > MaxTime || f.Rate < 0 || f.Rate > mostFigure {
			return errors.New("its order for several streams is malformed")
		}
		if peers = f.Sources; f.Target != nil {
			peers = append(slices.Clip(peers), *f.Target)
		}
	default:
		return fmt.Errorf("it asked for the unknown step %q", wire.Printable(string(cmd.Step)))
	}
	for _, p := range peers {
		if p.Rank < 0 || p.Rank >= size || p.Rank == rank {
			return fmt.Errorf("it named %d as the peer of rank %d, in a job of %d", p.Rank, rank, size)
		}
	}
	return nil
}

// reply is a rank's outcome of a command.
type reply struct {
	Serial  uint32 `json:"serial"`
	Failure string `json:"failure,omitempty"`
	Corrupt bool   `json:"corrupt,omitempty"` // The failure is that wrong data arrived.

	Inventory *inventory `json:"inventory,omitempty"` // This answers prepare.

	// These answer inspect.
	Ports []Port          `json:"ports,omitempty"`
	Rises []counters.Rise `json:"rises,omitempty"`

	End     *end     `json:"end,omitempty"`     // This is from both sides of a stream, or the sender in a flood.
	Inflows []inflow `json:"inflows,omitempty"` // A flood's receiver has one for each of its sources.

	// These are from the side that leads.
	Transport string          `json:"transport,omitempty"`
	Latency   results.Latency `json:"latency,omitzero"`
	Bandwidth float64         `json:"bandwidth,omitempty"`
}

// These bounds on a figure are far beyond any that can be measured. They keep ratios finite.
const leastFigure, mostFigure = 1e-12, 1e12

// check validates the reply to a command, and makes its text short and printable.
func (r *reply) check(cmd command) error {
	for _, text := range r.texts() {
		*text = wire.Printable(*text)
	}
	var figures []*float64
	switch l := r.Latency; {
	case r.Serial != cmd.Serial:
		return fmt.Errorf("it answered order %d in place of %d", r.Serial, cmd.Serial)
	case r.Failure != "":
	case !r.isWhole(cmd):
		return fmt.Errorf("its reply to the step %s lacks a part", cmd.Step)
	case cmd.Step == flood:
		for i := range r.Inflows {
			figures = append(figures, &r.Inflows[i].Bandwidth)
		}
	case !cmd.Leads:
	case cmd.Step == connect && r.Transport == "":
		return errors.New("its reply names no transport")
	case cmd.Step == latency:
		figures = []*float64{l.Mean, l.P50, l.P99, l.P999, l.Max}
	case cmd.Step == bandwidth:
		figures = []*float64{&r.Bandwidth}
	}
	for _, v := range figures {
		if v == nil || *v < leastFigure || *v > mostFigure {
			return fmt.Errorf("its reply has no %s that could have been measured", cmd.Step)
		}
	}
	return nil
}

// isWhole reports whether a reply that tells of no failure has the descriptions that its step asks for.
func (r *reply) isWhole(cmd command) bool {
	switch cmd.Step {
	case prepare:
		return r.Inventory != nil && len(r.Inventory.Ports) <= maxPorts
	case inspect:
		return len(r.Ports) <= maxPorts && len(r.Rises) <= maxRises
	case bandwidth:
		return r.End != nil
	case flood:
		return (r.End != nil || cmd.Flood.Target == nil) && len(r.Inflows) == len(cmd.Flood.Sources) &&
			!slices.ContainsFunc(r.Inflows, func(in inflow) bool { return in.End == nil })
	default:
		return true
	}
}

// texts lists every string in the reply that a report may show.
func (r *reply) texts() []*string {
	texts := []*string{&r.Failure, &r.Transport}
	addPorts := func(ports []Port) {
		for i := range ports {
			p := &ports[i]
			texts = append(texts, &p.Name, &p.Model, &p.Layer, &p.State, &p.Physical)
		}
	}
	addReasons := func(list []weft.Transport) {
		for i := range list {
			texts = append(texts, &list[i].Name, &list[i].Reason)
		}
	}
	addPorts(r.Ports)
	if inv := r.Inventory; inv != nil {
		addPorts(inv.Ports)
		addReasons(inv.Transports)
		if inv.GPU != nil {
			texts = append(texts, &inv.GPU.Name, &inv.GPU.Address)
		}
	}
	for i := range r.Rises {
		texts = append(texts, &r.Rises[i].Device, &r.Rises[i].Counter, (*string)(&r.Rises[i].Kind))
	}
	for _, in := range append(slices.Clip(r.Inflows), inflow{End: r.End}) {
		if e := in.End; e != nil {
			addReasons(e.PassedOver)
			addReasons(e.Failed)
			texts = append(texts, &e.Copied)
			for i := range e.Ports {
				texts = append(texts, &e.Ports[i])
			}
		}
	}
	return texts
}

// errorText returns an error's text, short and printable, and without the prefixes of the packages
// that it passed through.
func errorText(err error) string {
	return wire.Printable(strings.NewReplacer("weft: ", "", "cluster: endpoint: ", "").Replace(err.Error()))
}

func sendRecord[T command | reply](ctx context.Context, ep *weft.Endpoint, record T) error {
	return jsonmsg.Send(ctx, ep, tagRecord, record)
}

func recvRecord[T command | reply](ctx context.Context, ep *weft.Endpoint) (T, error) {
	return recvJSON[T](ctx, ep, tagRecord)
}

// recvJSON allocates only what the record needs, since most are small, and rank 0 receives them while it measures.
func recvJSON[T any](ctx context.Context, ep *weft.Endpoint, tag weft.Tag) (record T, err error) {
	st, err := ep.Probe(ctx, weft.Match{Tag: tag})
	if err == nil {
		_, err = jsonmsg.Recv(ctx, ep, weft.Match{Tag: tag}, make([]byte, min(st.Len, maxRecord)), &record)
	}
	if errors.Is(err, jsonmsg.ErrMalformed) {
		err = errors.New("what it sent is not a record of weft mesh")
	}
	return record, err
}
