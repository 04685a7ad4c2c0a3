package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is rank 0's part in the checks of a job, and job_rank.go is every rank's. Each rank sends records,
// and rank 0 answers each. No rank waits for another, so ranks that are stuck cost one timeout in all.

// Job is the part of a cluster.Job that the doctor uses.
type Job interface {
	Rank() int
	LocalRank() int
	Size() int
	Host(rank int) string
	Endpoint(ctx context.Context, rank int) (*weft.Endpoint, error)
}

const (
	recordVersion          = 1
	tagRecord     weft.Tag = 0

	maxRecord = 64 << 10 // This bounds a record, in bytes.
	maxItems  = 4096     // This bounds the findings of one rank, and also its properties.

	// maxSteps is more than the number of timeouts that one rank's checks can use up. It bounds a rank that
	// stays in touch and never finishes.
	maxSteps = 1000
)

// record is a message to rank 0. One with only a Version is a heartbeat.
type record struct {
	Version  int       `json:"version"`
	Finding  *Finding  `json:"finding,omitempty"`
	Property *Property `json:"property,omitempty"`

	// Setup asks whether the rank is to run the trials. It names the GPUs and the settings that they would use.
	Setup *string `json:"setup,omitempty"`
	Done  bool    `json:"done,omitempty"`
}

// answer is rank 0's reply to a record.
type answer struct {
	Timeout time.Duration `json:"timeout_ns"`
	Try     bool          `json:"try,omitempty"` // The rank is the first of its host with that Setup.
}

// collector gathers the records of all ranks.
type collector struct {
	timeout time.Duration
	ranks   []Rank   // Each is written only by the goroutine that serves it.
	tried   sync.Map // Its keys are the hosts and setups for which some rank runs the trials.
}

// Gather is rank 0's part. It runs this rank's checks, and returns when every other has finished its own or is
// found dead. If ctx ends, it returns what it has.
func Gather(ctx context.Context, job Job, o Options) []Rank {
	c := &collector{timeout: o.Timeout, ranks: make([]Rank, job.Size())}
	var all sync.WaitGroup
	for rank := range c.ranks {
		r := &c.ranks[rank]
		*r = Rank{Rank: rank, Host: results.Printable(job.Host(rank)), Status: Interrupted, Properties: []Property{}}
		switch {
		case rank == 0:
		case r.Host == "":
			r.Status, r.Reason = Absent, "it never joined the job"
		default:
			all.Go(func() { c.serve(ctx, job, r) })
		}
	}
	own := &c.ranks[0]
	examineRank(ctx, o, job.LocalRank(), func(rec record) answer {
		a, _ := c.take(own, rec) // This rank's own records keep to the limits.
		return a
	})
	all.Wait()
	return c.ranks
}

// serve answers one rank's records until it has finished, and otherwise notes why it has not.
func (c *collector) serve(ctx context.Context, job Job, r *Rank) {
	limited, cancel := context.WithTimeout(ctx, maxSteps*c.timeout)
	defer cancel()
	buf := make([]byte, maxRecord)
	var err error
	for err == nil && r.Status != Finished {
		err = c.serveRecord(limited, job, r, buf)
	}
	switch {
	case r.Status == Finished || ctx.Err() != nil:
	case errors.Is(err, context.DeadlineExceeded):
		r.Status, r.Reason = Silent, fmt.Sprintf("it did not answer rank 0 for %v (--timeout)", c.timeout)
	case errors.Is(err, io.EOF):
		r.Status, r.Reason = Lost, "it left the job before its checks had finished"
	default:
		r.Status, r.Reason = Lost, wire.Printable(plain(err))
	}
}

func (c *collector) serveRecord(ctx context.Context, job Job, r *Rank, buf []byte) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	ep, err := job.Endpoint(ctx, r.Rank)
	if err != nil {
		return err
	}
	var rec record
	if _, err := jsonmsg.Recv(ctx, ep, weft.Match{Tag: tagRecord}, buf, &rec); err != nil {
		return err
	}
	a, err := c.take(r, rec)
	if err != nil {
		return err
	}
	return jsonmsg.Send(ctx, ep, tagRecord, a)
}

var statuses = []Status{OK, Note, Warning, Failure, Skipped, Unknown}

// take checks a rank's record, and adds it to what is known of that rank.
func (c *collector) take(r *Rank, rec record) (answer, error) {
	a := answer{Timeout: c.timeout}
	switch f := rec.Finding; {
	case rec.Version != recordVersion:
		return a, fmt.Errorf("it speaks version %d of weft doctor's protocol, and rank 0 version %d",
			rec.Version, recordVersion)
	case len(r.findings) >= maxItems || len(r.Properties) >= maxItems:
		return a, fmt.Errorf("it sent more than %d findings or properties", maxItems)
	case f != nil:
		if !slices.Contains(statuses, f.Status) || !slices.Contains(groupOrder, f.Group) {
			return a, errors.New("it sent a finding of an unknown status or group")
		}
		f.Ranks, f.Hosts = nil, nil
		r.findings = append(r.findings, f.printable())
	case rec.Property != nil:
		r.Properties = append(r.Properties, rec.Property.printable())
	case rec.Setup != nil && !r.asked:
		_, tried := c.tried.LoadOrStore([2]string{r.Host, *rec.Setup}, true)
		a.Try, r.asked = !tried, true
	case rec.Done:
		r.Status = Finished
	}
	return a, nil
}
