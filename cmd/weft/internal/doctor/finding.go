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
	Note    Status = "note"    // nothing is wrong, and it is worth knowing
	Warning Status = "warning" // Weft works, but slower or less safely than it could
	Failure Status = "failure" // something that this host has, or was asked for, does not work
	Skipped Status = "skipped" // the check does not apply
	Unknown Status = "unknown" // it applies, and could not tell
)

// Finding is the outcome of one check on one subject. Its text is printable, on one line.
type Finding struct {
	Group   string `json:"group"`
	Check   string `json:"check"`
	Subject string `json:"subject"` // a variable, device, port or path; empty for the whole host
	Status  Status `json:"status"`
	Seen    string `json:"seen"`
	Cure    string `json:"cure"` // never empty for a Warning or a Failure
}

// check is a stable id, and what the check is about.
type check struct{ id, subject string }

func (c check) saw(s Status, format string, args ...any) Finding {
	return Finding{Check: c.id, Subject: c.subject, Status: s, Seen: fmt.Sprintf(format, args...)}
}

func (f Finding) cure(format string, args ...any) Finding {
	f.Cure = fmt.Sprintf(format, args...)
	return f
}

// maxText bounds each text of a Finding, in bytes before escaping.
const maxText = 2000

func (f Finding) printable() Finding {
	for _, text := range []*string{&f.Subject, &f.Seen, &f.Cure} {
		if len(*text) > maxText {
			*text = (*text)[:maxText] + "..."
		}
		*text = results.Printable(*text)
	}
	return f
}
