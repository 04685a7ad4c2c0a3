package doctor

import (
	"cmp"
	"math/bits"
	"strings"

	"github.com/weftcomm/weft/internal/config/units"
)

func (h *host) judgeProcess() []Finding {
	if !h.linux {
		return []Finding{check{id: "container"}.saw(Skipped, "limits and containers are examined on Linux only")}
	}
	return []Finding{h.judgeContainer(), h.judgeSharedMemory(), h.judgeLockedMemory(), h.judgeOpenFiles(), h.judgeQuota()}
}

func (h *host) judgeContainer() Finding {
	p, c := h.process, check{id: "container"}
	var signs []string
	if p.container != "" {
		signs = append(signs, "in a container ("+p.container+")")
	}
	if p.userNS {
		signs = append(signs, "in a user namespace")
	}
	if p.seccomp {
		signs = append(signs, "under a seccomp filter")
	}
	switch {
	case len(signs) == 0:
		return c.saw(OK, "no sign of a container or a seccomp filter")
	case p.container == "":
		return c.saw(Note, "%s", strings.Join(signs, ", "))
	}
	return c.saw(Note, "%s; shared memory reaches only peers of the same user and network namespace",
		strings.Join(signs, ", "))
}

func (h *host) judgeSharedMemory() Finding {
	c, reason := check{id: "shared-memory"}, h.whyUnusable("shm")
	switch {
	case !h.permits("shm"):
		return c.saw(Skipped, "WEFT_TRANSPORTS leaves shm out")
	case h.pathsErr != nil:
		return c.saw(Unknown, "the paths could not be tried")
	case reason == "":
		return c.saw(OK, "a sealed memfd and a Unix socket can be made")
	}
	f := c.saw(Warning, "%s; peers on this host will take a slower path", reason)
	switch {
	case strings.Contains(reason, "too many open files"):
		return f.cure("%s", h.raise(openFiles))
	case strings.HasPrefix(reason, "mmap") || strings.HasPrefix(reason, "ftruncate"):
		return f.cure("Each connection maps a file of 8.1 MiB. Raise ulimit -v and ulimit -f.")
	case h.process.seccomp:
		return f.cure("Have the seccomp filter allow memfd_create, fcntl and AF_UNIX sockets: in the container's profile, " +
			"or in a systemd unit's SystemCallFilter and RestrictAddressFamilies.")
	}
	return f.cure("Allow memfd_create, its seals and Unix sockets in the sandbox or in the AppArmor or SELinux policy.")
}

// resource is a resource limit's name in limits.conf, with a value that is enough for Weft.
type resource struct{ name, value string }

var (
	lockedMemory = resource{"memlock", "unlimited"}
	openFiles    = resource{"nofile", "65536"}
)

// raise says how to raise a limit where this process runs.
func (h *host) raise(r resource) string {
	upper := strings.ToUpper(r.name)
	unit := "Limit" + upper + "=" + strings.Replace(r.value, "unlimited", "infinity", 1)
	switch container := h.process.container; {
	case container == kubernetes:
		return "A pod inherits the limit: set " + unit + " in the systemd unit of the node's container runtime."
	case container == docker || container == podman:
		return "Start the container with --ulimit " + r.name + "=" + strings.Replace(r.value, "unlimited", "-1", 1) + "."
	case h.getenv("SLURM_JOB_ID") != "":
		return "Set " + unit + " in slurmd's systemd unit, and PropagateResourceLimitsExcept=" + upper + " in slurm.conf."
	}
	return `Put "* - ` + r.name + " " + r.value + `" in /etc/security/limits.conf and log in again; ` +
		"for a systemd service, set " + unit + "."
}

const (
	railBytes = 536 << 10 // The memory that a node's first rail on a device locks.

	// ampleLocked is a limit on locked memory that is enough for the buffers of a usual job.
	ampleLocked = 1 << 30
)

func (h *host) judgeLockedMemory() Finding {
	p, c := h.process, check{id: "locked-memory"}
	size := units.FormatSize(p.locked.soft)
	switch {
	case p.locked.soft == unread:
		return c.saw(Unknown, "/proc/self/limits cannot be read")
	case p.locked.soft == unlimited:
		return c.saw(OK, "unlimited")
	case len(h.cardsInUse()) == 0 && !h.slingshot:
		return c.saw(OK, "%s, which only RDMA would count against", size)
	case p.ipcLock && !p.userNS:
		return c.saw(OK, "%s, but this process has CAP_IPC_LOCK, which lifts the limit", size)
	}
	size += ", and no CAP_IPC_LOCK"
	if p.ipcLock {
		size += " outside its user namespace"
	}
	f := c.saw(Note, "%s; what does not fit is copied", size)
	if p.locked.soft < railBytes {
		f = c.saw(Failure, "%s; the first rail on each device locks %s", size, units.FormatSize(railBytes))
	} else if p.locked.soft < ampleLocked {
		f = c.saw(Warning, "%s; busy connections may lack buffers, and large transfers may be copied", size)
	}
	switch {
	case p.locked.hard == unlimited:
		return f.cure("Run ulimit -l unlimited before the program; the hard limit allows it.")
	case p.container == kubernetes && !p.userNS:
		return f.cure("%s Or, for a container that runs as root, add IPC_LOCK to securityContext.capabilities.",
			h.raise(lockedMemory))
	}
	return f.cure("%s", h.raise(lockedMemory))
}

// fewFiles is the limit on open files below which a job of some hundred peers may run out.
const fewFiles = 4096

// judgeOpenFiles judges the soft limit. Go's runtime has raised that to the hard one, as it does in any
// program that uses Weft.
func (h *host) judgeOpenFiles() Finding {
	c, n := check{id: "open-files"}, h.process.files.soft
	const use = "a connection takes 1, or 6 over two RDMA rails"
	switch {
	case n == unread:
		return c.saw(Unknown, "/proc/self/limits cannot be read")
	case n == unlimited:
		return c.saw(OK, "unlimited")
	case n < fewFiles-1: // Go raises the soft limit to one below the hard one.
		return c.saw(Warning, "the limit is %d; %s", n, use).cure("%s", h.raise(openFiles))
	}
	return c.saw(OK, "the limit is %d; %s", n, use)
}

func (h *host) judgeQuota() Finding {
	p, c, cpus := h.process, check{id: "cpu-quota"}, 0
	if p.cpus == nil {
		return c.saw(Unknown, "/proc/self/status cannot be read")
	}
	for _, word := range p.cpus.Bits() {
		cpus += bits.OnesCount(uint(word))
	}
	switch {
	case p.quota == 0:
		return c.saw(OK, "none; CPUs allowed: %d", cpus)
	case p.quota >= float64(cpus):
		return c.saw(OK, "%.3g CPUs' time, which covers the %d allowed", p.quota, cpus)
	}
	// Go sets GOMAXPROCS from the quota, but never below 2, so only a smaller quota is sure to be overrun.
	status := Note
	if p.quota < 2 || p.throttled > 0 {
		status = Warning
	}
	how := map[string]string{
		kubernetes: "Drop the container's CPU limit, or give it whole CPUs with the static CPU manager.",
		docker:     "Use --cpuset-cpus in place of --cpus.",
		podman:     "Use --cpuset-cpus in place of --cpus.",
	}
	return c.saw(status, "%.3g CPUs' time on %d CPUs, throttled %d times so far; a wait spins before it sleeps, "+
		"and a process that has spent its quota stands still for the rest of the period", p.quota, cpus, p.throttled).
		cure("%s", cmp.Or(how[p.container], "Limit the control group by a CPU set and not a quota: "+
			"in systemd, AllowedCPUs in place of CPUQuota."))
}
