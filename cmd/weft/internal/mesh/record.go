package mesh

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	recordVersion = 1
	maxRecord     = 4 << 10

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
	leave     step = "leave" // This is the one step with no reply.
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
}

// check validates a command for the rank that received it, in a job of this size.
func (cmd command) check(rank, size int) error {
	if cmd.Version != recordVersion {
		return fmt.Errorf("it speaks version %d of weft mesh's protocol, and this rank %d", cmd.Version, recordVersion)
	}
	switch cmd.Step {
	case idle, leave:
	case prepare:
		if cmd.Plan == nil || cmd.Local < 0 || cmd.Local >= size {
			return errors.New("its order to prepare is malformed")
		}
		return cmd.Plan.Check()
	case connect, latency, bandwidth:
		if cmd.Peer < 0 || cmd.Peer >= size || cmd.Peer == rank {
			return fmt.Errorf("it named %d as the peer of rank %d, in a job of %d", cmd.Peer, rank, size)
		}
	default:
		return fmt.Errorf("it asked for the unknown step %q", wire.Printable(string(cmd.Step)))
	}
	return nil
}

// reply is a rank's outcome of a command.
type reply struct {
	Serial  uint32 `json:"serial"`
	Failure string `json:"failure,omitempty"`
	Corrupt bool   `json:"corrupt,omitempty"` // The failure is that wrong data arrived.

	// These answer prepare.
	CPUs int  `json:"cpus,omitempty"`
	GPU  *GPU `json:"gpu,omitempty"`

	// These are from the side that leads.
	Transport string          `json:"transport,omitempty"`
	Latency   results.Latency `json:"latency,omitzero"`
	Bandwidth float64         `json:"bandwidth,omitempty"`
}

// These bounds on a figure are far beyond any that can be measured. They keep ratios finite.
const leastFigure, mostFigure = 1e-12, 1e12

// check validates the reply to a command, and makes its text short and printable.
func (r *reply) check(cmd command) error {
	r.Failure, r.Transport = wire.Printable(r.Failure), wire.Printable(r.Transport)
	if r.GPU != nil {
		r.GPU.Name, r.GPU.Address = wire.Printable(r.GPU.Name), wire.Printable(r.GPU.Address)
	}
	var figures []*float64
	switch l := r.Latency; {
	case r.Serial != cmd.Serial:
		return fmt.Errorf("it answered order %d in place of %d", r.Serial, cmd.Serial)
	case r.Failure != "" || !cmd.Leads:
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

// errorText returns an error's text, short and printable, and without the prefixes of the packages
// that it passed through.
func errorText(err error) string {
	return wire.Printable(strings.NewReplacer("weft: ", "", "cluster: endpoint: ", "").Replace(err.Error()))
}

func sendRecord[T command | reply](ctx context.Context, ep *weft.Endpoint, record T) error {
	return jsonmsg.Send(ctx, ep, tagRecord, record)
}

func recvRecord[T command | reply](ctx context.Context, ep *weft.Endpoint) (record T, err error) {
	_, err = jsonmsg.Recv(ctx, ep, weft.Match{Tag: tagRecord}, make([]byte, maxRecord), &record)
	if errors.Is(err, jsonmsg.ErrMalformed) {
		err = errors.New("what it sent is not a record of weft mesh")
	}
	return record, err
}
