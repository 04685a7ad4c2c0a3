package perf

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/wire"
)

// Limits on Options.
const (
	MaxPieces = 1 << 16 // This is the most pieces in one message.
	MaxRuns   = 1024    // This is the most entries in Options.Pieces.
	MaxHeader = wire.MaxHeader
)

// Pieces is a run of equal pieces of a message.
type Pieces struct {
	Size  int `json:"size"`
	Count int `json:"count"`
}

// Options are the settings that suit only some tests. A Case may have any of
// them, so that one set of flags serves a whole batch, and Case.Unused names
// those that its test has no use for.
type Options struct {
	// A side that is a vector cuts its buffer into Pieces, which add up to the
	// size. They start Spacing bytes apart, or if that is 0 they lie end to end.
	SendVector bool     `json:"send_vector"`
	RecvVector bool     `json:"recv_vector"`
	Pieces     []Pieces `json:"pieces"`
	Spacing    int      `json:"spacing"`

	Wildcard   bool `json:"wildcard"`    // A receive matches any tag.
	ProbeFirst bool `json:"probe_first"` // A receive is posted only when its message has come.
	Poll       bool `json:"poll"`        // A wait never sleeps.

	Header      int  `json:"header"`       // Each active message has a header of this many bytes.
	CopyPayload bool `json:"copy_payload"` // A handler fetches even what it could read in place.

	// AsArrived makes a stream's reader take all that has arrived, and not one message at a time.
	AsArrived bool `json:"as_arrived"`
}

// Total returns the size of a message in these pieces, and how many it has.
func Total(runs []Pieces) (size, count int, err error) {
	if len(runs) > MaxRuns {
		return 0, 0, fmt.Errorf("the list has %d sizes, and the most is %d; SIZE:COUNT repeats one", len(runs), MaxRuns)
	}
	for _, run := range runs {
		if run.Count < 1 || run.Count > MaxPieces-count {
			return 0, 0, fmt.Errorf("a message must have from 1 to %d pieces", MaxPieces)
		}
		if run.Size < 0 || run.Size > wire.MaxMessage {
			return 0, 0, fmt.Errorf("a size is %d bytes, and must be from 0 to %s", run.Size, units.FormatSize(wire.MaxMessage))
		}
		size, count = size+run.Size*run.Count, count+run.Count
	}
	return size, count, nil
}

func (o Options) vector() bool { return o.SendVector || o.RecvVector }

// applicable returns the options that t can use, and a sentence for each of the others.
func (o Options) applicable(t Test) (_ Options, unused []string) {
	drop := func(given *bool, suits bool, flag, where string) {
		if *given && !suits {
			*given = false
			unused = append(unused, fmt.Sprintf("%s has no effect on %s: it is for %s.", flag, t.Name, where))
		}
	}
	dropSize := func(size *int, suits bool, flag, where string) {
		given := *size != 0
		drop(&given, suits, flag, where)
		if !given {
			*size = 0
		}
	}
	const tagTests, activeTests = "the tag_ tests", "the ucp_am_ tests"
	ordered := t.Family == Ordered
	drop(&o.SendVector, t.Atomic == 0 && !t.Batch && !ordered, "-D iov", "messages, streams, and single puts and gets")
	drop(&o.RecvVector, !t.OneSided() && !ordered, "The receiver's -D iov", "messages and streams")
	dropSize(&o.Spacing, o.vector(), "-i", "a side that has -D iov")
	drop(&o.Wildcard, t.Family == Tagged, "-C", tagTests)
	drop(&o.ProbeFirst, t.Family == Tagged, "-U", tagTests)
	drop(&o.Poll, t.Family == Tagged, "-E poll", tagTests+", and other waits sleep after a short spin")
	dropSize(&o.Header, t.Family == Active, "-H", activeTests)
	drop(&o.CopyPayload, t.Family == Active, "-y", activeTests)
	drop(&o.AsArrived, t.Family == Stream, "-r recv_data", "the stream_ tests")
	drop(&o.RecvVector, !o.AsArrived, "The receiver's -D iov", "-r recv")
	if !o.vector() {
		o.Pieces, o.Spacing = nil, 0
	}
	return o, unused
}

// validate checks the options for a message of the given size.
func (o Options) validate(size int) error {
	total, _, err := Total(o.Pieces)
	switch {
	case err != nil:
		return err
	case len(o.Pieces) > 0 && total != size:
		return fmt.Errorf("the pieces add up to %d bytes, and the size is %d", total, size)
	case o.Header < 0 || o.Header > MaxHeader:
		return fmt.Errorf("the header (-H) is %d bytes, and must be from 0 to %d", o.Header, MaxHeader)
	case o.Spacing < 0 || o.Spacing > wire.MaxMessage:
		most := units.FormatSize(wire.MaxMessage)
		return fmt.Errorf("the stride (-i) is %d bytes, and must be from 0 to %s", o.Spacing, most)
	}
	for _, run := range o.Runs(size) {
		if o.Spacing != 0 && run.Size > o.Spacing {
			return fmt.Errorf("a piece of %d bytes is longer than the stride (-i) of %d", run.Size, o.Spacing)
		}
	}
	return nil
}

// Runs returns o.Pieces, or the whole message as one piece if there are none.
func (o Options) Runs(size int) []Pieces {
	if len(o.Pieces) == 0 {
		return []Pieces{{size, 1}}
	}
	return o.Pieces
}

// Names returns the options in the words that a Result has for them.
func (o Options) Names() (names []string) {
	list := make([]string, len(o.Pieces))
	for i, run := range o.Pieces {
		list[i] = strconv.Itoa(run.Size)
		if run.Count > 1 {
			list[i] += ":" + strconv.Itoa(run.Count)
		}
	}
	for _, option := range []struct {
		given bool
		name  string
	}{
		{o.SendVector, "send iov"}, {o.RecvVector, "recv iov"},
		{len(list) > 0, "pieces " + strings.Join(list, ",")}, {o.Spacing > 0, "stride " + strconv.Itoa(o.Spacing)},
		{o.Wildcard, "wildcard"}, {o.ProbeFirst, "probe"}, {o.Poll, "poll"},
		{o.Header > 0, "header " + strconv.Itoa(o.Header)}, {o.CopyPayload, "copy"}, {o.AsArrived, "recv_data"},
	} {
		if option.given {
			names = append(names, option.name)
		}
	}
	return names
}
