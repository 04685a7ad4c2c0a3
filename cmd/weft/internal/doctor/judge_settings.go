package doctor

import (
	"errors"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/config/env"
)

func (h *host) judgeSettings() []Finding {
	return slices.Concat(h.judgeVariables(), []Finding{h.judgeValues()}, h.judgeCredentials(), h.judgePaths())
}

func (h *host) judgeVariables() (all []Finding) {
	for _, t := range env.Unknown(h.environ) {
		all = append(all, check{"variables", t.Name}.saw(Warning, "it is not a setting, and is ignored").
			cure("The nearest is %s. Rename it, or unset it.", t.Nearest))
	}
	if all == nil {
		all = append(all, check{id: "variables"}.saw(OK, "no WEFT_ variable is mistyped"))
	}
	return all
}

func (h *host) judgeValues() Finding {
	c := check{id: "values"}
	set := slices.DeleteFunc(env.Names(), func(name string) bool { return h.getenv(name) == "" })
	switch {
	case errors.As(h.pathsErr, new(hungError)):
		return c.saw(Unknown, "the paths could not be tried with them")
	case h.pathsErr != nil:
		return c.saw(Failure, "%s", plain(h.pathsErr)).
			cure("Correct or unset the variable. Until then every program fails in weft.Open.")
	case len(set) == 0:
		return c.saw(OK, "every setting has its default")
	}
	return c.saw(OK, "set: %s", strings.Join(set, ", "))
}

func (h *host) judgePaths() (all []Finding) {
	c, usable := check{id: "paths"}, h.usablePaths()
	switch {
	case errors.As(h.pathsErr, new(hungError)):
		return []Finding{c.saw(Failure, "trying the paths: %v", h.pathsErr).
			cure(hungDriver + " WEFT_TRANSPORTS=shm,tcp leaves RDMA alone.")}
	case h.pathsErr != nil:
		return []Finding{c.saw(Skipped, "a setting is bad")}
	}
	status := Failure
	if len(usable) > 0 {
		status, all = Warning, append(all, c.saw(OK, "this host can use %s", strings.Join(usable, ", ")))
	}
	for _, t := range h.paths {
		if t.Reason != "" && (h.asksFor(t.Name) || len(usable) == 0 && h.permits(t.Name)) {
			all = append(all, check{c.id, t.Name}.saw(status, "it is asked for, but %s", t.Reason).
				cure("Mend that, or list other paths in WEFT_TRANSPORTS."))
		}
	}
	return all
}

const hungDriver = "The driver or its device has hung. Look in dmesg, and reload the driver or restart the host."

// plain returns an error's text without the library's prefix.
func plain(err error) string { return strings.ReplaceAll(err.Error(), "weft: ", "") }
