package doctor

import (
	"fmt"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Status is the outcome of a check.
type Status string

// The statuses. They are part of the JSON format.
const (
	OK      Status = "ok"
	Note    Status = "note"    // Nothing is wrong, but the fact is worth knowing.
	Warning Status = "warning" // Weft works, but slower or less safely than it could.
	Failure Status = "failure" // Something that this host has, or was asked for, does not work.
	Skipped Status = "skipped" // The check does not apply.
	Unknown Status = "unknown" // The check applies, but could not find the answer.
)

// Finding is the outcome of one check on one subject. Its text is printable, on one line.
type Finding struct {
	Group   string `json:"group"`
	Check   string `json:"check"`
	Subject string `json:"subject"` // A variable, device, port or path, or empty for the whole host.
	Status  Status `json:"status"`
	Seen    string `json:"seen"`
	Cure    string `json:"cure"` // It is never empty for a Warning or a Failure.

	// In the report of a job, these are the ranks and the hosts that the finding is about.
	Ranks []int    `json:"ranks,omitempty"`
	Hosts []string `json:"hosts,omitempty"`
}

// check names a check by its stable ID, and the subject that it is applied to.
type check struct{ id, subject string }

// saw returns a finding of this check, with what was seen.
func (c check) saw(s Status, format string, args ...any) Finding {
	return Finding{Check: c.id, Subject: c.subject, Status: s, Seen: fmt.Sprintf(format, args...)}
}

// cure returns f with the advice on how to mend it.
func (f Finding) cure(format string, args ...any) Finding {
	f.Cure = fmt.Sprintf(format, args...)
	return f
}

// maxText bounds each text of a Finding, in bytes before escaping.
const maxText = 2000

func (f Finding) printable() Finding {
	for _, text := range []*string{&f.Check, &f.Subject, &f.Seen, &f.Cure} {
		if len(*text) > maxText {
			*text = (*text)[:maxText] + "..."
		}
		*text = results.Printable(*text)
	}
	return f
}
