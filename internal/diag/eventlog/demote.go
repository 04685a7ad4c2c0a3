package eventlog

import (
	"cmp"
	"log/slog"
)

// Topic is a set of subjects that events have.
type Topic uint8

// The topics.
const (
	Departures Topic = 1 << iota
	Fallbacks
	Refusals

	All = Departures | Fallbacks | Refusals
)

// Demote returns a logger that is like logger, or like slog.Default if that is nil, except that it gets a Log's
// events on these topics at the level Debug. It is for this module's programs that report those in their own way.
func Demote(logger *slog.Logger, topics Topic) *slog.Logger {
	handler := cmp.Or(logger, slog.Default()).Handler()
	if d, ok := handler.(demoter); ok {
		handler, topics = d.Handler, topics|d.topics
	}
	return slog.New(demoter{handler, topics})
}

type demoter struct {
	slog.Handler
	topics Topic
}
