package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func judgeDefault(p weft.Path) Finding {
	text := p.Transport
	if p.Encrypted {
		text += ", encrypted"
	}
	for _, t := range p.PassedOver {
		text += fmt.Sprintf("; not %s: %s", t.Name, t.Reason)
	}
	return check{id: "default-path"}.saw(OK, "%s", text)
}

// cures holds the advice for each path on which data is lost or stalls.
var cures = map[string]string{
	"shm": "Look for a process that is stopped or out of memory, and in dmesg.",
	"tcp": "If small messages pass and large ones stall, an MTU on the way is too small: try ping -M do -s SIZE. " +
		"Otherwise look at firewalls and proxies.",
	"verbs": "Compare the two sides' ports, GIDs and MTUs with the switches', " +
		"and see that firewalls pass UDP port 4791 for RoCE v2. " +
		"WEFT_DEVICES picks other ports, and weft ib_write_bw tries one by itself.",
	"ofi": "Give both sides the same provider, and try fi_pingpong. " +
		"With EFA, the security group must allow all traffic within itself, in and out.",
}

// judgeNotConnected judges a path that this host can use, but that did not connect to the peer.
func (h *host) judgeNotConnected(path string, err error, local bool) Finding {
	// The error lists each path's reason, in order.
	c, reason := check{"transfer", path}, strings.TrimSuffix(plain(err), ")")
	if _, rest, ok := strings.Cut(strings.Replace(reason, " ("+path+": ", "; "+path+": ", 1), "; "+path+": "); ok {
		reason = rest
	}
	for _, t := range h.paths {
		reason, _, _ = strings.Cut(reason, "; "+t.Name+": on this side, it is not listed")
	}
	switch peerLacks := strings.HasPrefix(reason, "on the peer, "); {
	case path == "shm" && !local && strings.Contains(reason, "different users"):
		return c.saw(Warning, "%s", reason).cure("Run both as the same user.")
	case path == "shm" && !local && (peerLacks || strings.Contains(reason, "different hosts")):
		return c.saw(Skipped, "%s", reason)
	case peerLacks && (strings.Contains(reason, "is not listed") || strings.Contains(reason, "encryption is required")):
		return c.saw(Skipped, "%s", reason)
	case peerLacks && !local:
		return c.saw(Warning, "%s", reason).cure("Run weft doctor on the peer.")
	case path == "shm":
		return c.saw(Failure, "it does not connect: %s", reason).
			cure("Have the sandbox allow abstract Unix sockets, and passing descriptors over them.")
	}
	return c.saw(Failure, "it does not connect: %s", reason).cure("%s", cures[path])
}

const longerTimeout = "On a slow or busy host, give a longer --timeout."

// judgeFailedTrial judges an outcome that has an error. mismatch is the cure to give if wrong bytes arrived.
func judgeFailedTrial(c check, o outcome, mismatch string) Finding {
	f := c.saw(Failure, "%v: %s", o.failed, plain(o.err))
	if o.limit > 0 && !loops.IsMismatch(o.err) {
		f = c.saw(Failure, "%v: it did not finish in %v, which is the doctor's own limit (--timeout)", o.failed, o.limit)
		if !errors.Is(o.err, context.DeadlineExceeded) {
			f.Seen += "; after that, " + plain(o.err)
		}
	}
	switch {
	case errors.Is(o.err, errNotTried):
		return c.saw(Unknown, "%v", o.err)
	case loops.IsMismatch(o.err):
		return f.cure("%s", mismatch)
	case errors.As(o.err, new(hungError)):
		return f.cure(hungDriver)
	case strings.Contains(f.Seen, "--max-memory"):
		return f.cure("Start the server again with a larger --max-memory.")
	case errors.Is(o.err, session.ErrOver) && o.limit > 0:
		return f.cure("See what the server has printed, and start it again. %s", longerTimeout)
	case errors.Is(o.err, session.ErrOver):
		return f.cure("See what the server has printed, start it again, and repeat this.")
	case o.limit > 0 || errors.Is(o.err, context.DeadlineExceeded):
		return f.cure("%s %s", cures[o.failed.Transport], longerTimeout)
	case c.id == "gpu-transfer":
		return f.cure("See with nvidia-smi that the GPU is healthy and has memory free. " +
			"WEFT_STAGE_GPU=1 keeps it from being shared.")
	}
	return f.cure("%s", cures[c.subject])
}

// moved returns the number of payloads in the results, and their total size as text.
func moved(all []results.Result) (count int64, size string) {
	bytes := 0.0
	for _, r := range all {
		n := r.Iterations
		if strings.HasSuffix(r.Test, "_lat") {
			n *= 2
		}
		count, bytes = count+n, bytes+float64(n)*float64(r.Size)
	}
	return count, results.Figure(bytes/(1<<20)) + " MiB"
}

// distinct joins the different values that results have.
func distinct(all []results.Result, value func(results.Result) string) string {
	var list []string
	for _, r := range all {
		if v := value(r); v != "" && !slices.Contains(list, v) {
			list = append(list, v)
		}
	}
	return strings.Join(list, "; ")
}

func protocols(all []results.Result) string {
	return distinct(all, func(r results.Result) string { return strings.TrimSuffix(r.Protocol, ", throttled") })
}

func judgeTransfer(path string, o outcome) Finding {
	c := check{"transfer", path}
	if o.err != nil {
		return judgeFailedTrial(c, o, "Data is altered on its way, so do not use this path: "+
			"leave it out of WEFT_TRANSPORTS. Suspect a proxy, a card's offloads or firmware, or bad memory.")
	}
	_, size := moved(o.results)
	f := c.saw(OK, "%s arrived intact (%s)", size, protocols(o.results))
	if copied := distinct(o.results, func(r results.Result) string { return r.Copied }); copied != "" {
		f.Status, f.Seen = Warning, f.Seen+", but large transfers were copied: "+copied
		return f.cure("Mend that cause on the side that has it. It is most often the limit on locked memory.")
	}
	return f
}

// judgeRails reports the devices of the last connection.
func judgeRails(path string, o outcome) []Finding {
	var good, bad []string
	for _, r := range o.results[len(o.results)-1].Rails {
		if r.Reason == "" {
			good = append(good, r.Name)
		} else {
			bad = append(bad, "not on "+r.Name+": "+r.Reason)
		}
	}
	c := check{"rails", path}
	switch {
	case len(bad) > 0:
		return []Finding{c.saw(Warning, "on %s; %s", strings.Join(good, "; and on "), strings.Join(bad, "; ")).
			cure("%s", cures[path])}
	case len(good) > 0:
		return []Finding{c.saw(OK, "on %s", strings.Join(good, "; and on "))}
	}
	return nil
}

func judgeOrder(path string, o outcome) Finding {
	c := check{"order", path}
	if o.err != nil {
		cure := "A flag was seen before its data. Leave this path out of WEFT_TRANSPORTS, and report it with this output."
		if path == "verbs" {
			cure = "A flag was seen before its data. Set WEFT_RELAXED_ORDERING=off on both sides, " +
				"and see that the card's firmware does not force relaxed ordering (PCI_WR_ORDERING in mlxconfig). " +
				"Report it with this output."
		}
		return judgeFailedTrial(c, o, cure)
	}
	count, _ := moved(o.results)
	return c.saw(OK, "each of %d flags came after its data, by signal and by fence (%s)", count, protocols(o.results))
}

func (h *host) judgeGPUTransfer(path string, ordinal int, o outcome) Finding {
	c := check{"gpu-transfer", path}
	if ordinal > 0 {
		c.subject += ", " + gpuName(ordinal)
	}
	if o.err != nil {
		return judgeFailedTrial(c, o, "The GPU's data is wrong, or came after its signal. "+
			"Set WEFT_STAGE_GPU=1 on both sides. If that mends it, suspect the IOMMU or ACS.")
	}
	way := func(r results.Result) string { return *cmp.Or(r.GPUPath, new("")) }
	both := slices.DeleteFunc(slices.Clone(o.results), func(r results.Result) bool { return r.RecvMemory == perf.Host })
	staged := slices.DeleteFunc(slices.Clone(both), func(r results.Result) bool { return way(r) != "staged" })
	_, size := moved(o.results)
	switch {
	case o.refused != nil:
		return c.saw(Note, "%s arrived intact between GPU 0 and the peer's host memory; as for its GPU, %v", size, o.refused)
	case len(both) == 0:
		return c.saw(OK, "%s arrived intact between %s and the peer's host memory", size, gpuName(ordinal))
	case len(staged) > 0 && (path == "shm" || path == "verbs") && !h.isOn("WEFT_STAGE_GPU"):
		return c.saw(Warning, "%s arrived intact, but was staged through the host: %s", size,
			cmp.Or(distinct(staged, func(r results.Result) string { return r.NotDirect }), "the peer has the reason")).
			cure("Over verbs, see the check gpudirect on both sides. " +
				"On one host, both processes must see the GPU, and neither may set WEFT_STAGE_GPU.")
	}
	return c.saw(OK, "%s arrived intact, and each signal after its data (between GPU buffers: %s)",
		size, distinct(both, way))
}
