package mesh

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	recordVersion = 1
	maxRecord     = 4 << 10

	// tagRecord carries orders and replies. The tags of measurements lie above it.
	tagRecord weft.Tag = 0
)

// step is what an order asks for.
type step string

const (
	prepare   step = "prepare" // allocate for the plan
	idle      step = "idle"    // only reply
	connect   step = "connect"
	latency   step = "latency"
	bandwidth step = "bandwidth"
	leave     step = "leave" // the one step with no reply
)

// order is from rank 0 to a rank.
type order struct {
	Version int    `json:"version"`
	Serial  uint32 `json:"serial"` // keeps what a failed step left behind out of later ones
	Step    step   `json:"step"`

	// These are for prepare. Local counts the lower ranks on the same host.
	Plan  *Plan `json:"plan,omitempty"`
	Local int   `json:"local,omitempty"`

	// These are for a step on a link. The side that leads sends first, and holds the clock.
	Peer  int  `json:"peer,omitempty"`
	Leads bool `json:"leads,omitempty"`
}

// check holds an order against the job of the rank that got it.
func (o order) check(rank, size int) error {
	if o.Version != recordVersion {
		return fmt.Errorf("it speaks version %d of weft mesh's protocol, and this rank %d", o.Version, recordVersion)
	}
	switch o.Step {
	case idle, leave:
	case prepare:
		if o.Plan == nil || o.Local < 0 || o.Local >= size {
			return errors.New("its order to prepare is malformed")
		}
		return o.Plan.Check()
	case connect, latency, bandwidth:
		if o.Peer < 0 || o.Peer >= size || o.Peer == rank {
			return fmt.Errorf("it named %d as the peer of rank %d, in a job of %d", o.Peer, rank, size)
		}
	default:
		return fmt.Errorf("it asked for the unknown step %q", wire.Printable(string(o.Step)))
	}
	return nil
}

// reply is a rank's outcome of an order.
type reply struct {
	Serial  uint32 `json:"serial"`
	Failure string `json:"failure,omitempty"`
	Corrupt bool   `json:"corrupt,omitempty"` // the failure is that wrong data arrived

	// These answer prepare.
	CPUs int  `json:"cpus,omitempty"`
	GPU  *GPU `json:"gpu,omitempty"`

	// These are from the side that leads.
	Transport string          `json:"transport,omitempty"`
	Latency   results.Latency `json:"latency,omitzero"`
	Bandwidth float64         `json:"bandwidth,omitempty"`
}

// Bounds on a figure, far beyond any that can be measured, which keep ratios finite.
const leastFigure, mostFigure = 1e-12, 1e12

// check holds a reply against its order, and makes its text short and printable.
func (r *reply) check(o order) error {
	r.Failure, r.Transport = wire.Printable(r.Failure), wire.Printable(r.Transport)
	if r.GPU != nil {
		r.GPU.Name, r.GPU.Address = wire.Printable(r.GPU.Name), wire.Printable(r.GPU.Address)
	}
	var figures []*float64
	switch l := r.Latency; {
	case r.Serial != o.Serial:
		return fmt.Errorf("it answered order %d in place of %d", r.Serial, o.Serial)
	case r.Failure != "" || !o.Leads:
	case o.Step == connect && r.Transport == "":
		return errors.New("its reply names no transport")
	case o.Step == latency:
		figures = []*float64{l.Mean, l.P50, l.P99, l.P999, l.Max}
	case o.Step == bandwidth:
		figures = []*float64{&r.Bandwidth}
	}
	for _, v := range figures {
		if v == nil || *v < leastFigure || *v > mostFigure {
			return fmt.Errorf("its reply has no %s that could have been measured", o.Step)
		}
	}
	return nil
}

// inWords makes an error short and printable, without the names of the packages that it passed.
func inWords(err error) string {
	return wire.Printable(strings.NewReplacer("weft: ", "", "cluster: endpoint: ", "").Replace(err.Error()))
}

func tell[T order | reply](ctx context.Context, ep *weft.Endpoint, record T) error {
	body, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return ep.Send(ctx, tagRecord, weft.Bytes(body))
}

func hear[T order | reply](ctx context.Context, ep *weft.Endpoint) (record T, err error) {
	buf := make([]byte, maxRecord)
	st, err := ep.Recv(ctx, tagRecord, weft.Bytes(buf))
	if err == nil && json.Unmarshal(buf[:st.Len], &record) != nil {
		err = errors.New("what it sent is not a record of weft mesh")
	}
	return record, err
}
