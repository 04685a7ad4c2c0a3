package doctor

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

func (f files) process(h *host) process {
	const capIPCLock = 14
	status, limits := f.Text("proc/self/status"), f.Text("proc/self/limits")
	p := process{
		container: f.container(h), seccomp: sysfs.After(status, "Seccomp:") == "2",
		cpus:   sysfs.Mask(sysfs.After(status, "Cpus_allowed:")),
		locked: parseLimit(sysfs.After(limits, "Max locked memory")),
		files:  parseLimit(sysfs.After(limits, "Max open files")),
	}
	if caps := sysfs.Mask(sysfs.After(status, "CapEff:")); caps != nil {
		p.ipcLock = caps.Bit(capIPCLock) == 1
	}
	users := strings.Fields(f.Text("proc/self/uid_map"))
	p.userNS = len(users) > 0 && !slices.Equal(users, []string{"0", "0", "4294967295"})
	p.quota, p.throttled = f.quota()
	return p
}

// The kinds of container.
const (
	kubernetes = "Kubernetes"
	docker     = "Docker"
	podman     = "Podman"
	apptainer  = "Apptainer"
)

func (f files) container(h *host) string {
	switch {
	case h.getenv("KUBERNETES_SERVICE_HOST") != "" || strings.Contains(f.Text("proc/self/cgroup"), "kubepods"):
		return kubernetes
	case f.Has("run/.containerenv"):
		return podman
	case f.Has(".dockerenv"):
		return docker
	case f.Has(".singularity.d"):
		return apptainer
	}
	return cmp.Or(f.Text("run/systemd/container"), h.getenv("container"))
}

func parseLimit(line string) limit {
	l, fields := limit{unread, unread}, strings.Fields(line)
	for i, value := range []*int{&l.soft, &l.hard}[:min(len(fields), 2)] {
		if n, err := strconv.Atoi(fields[i]); err == nil {
			*value = n
		} else if fields[i] == "unlimited" {
			*value = unlimited
		}
	}
	return l
}

// quota returns the tightest CPU quota of this process's control group and those above it.
// A container may have its own group mounted at the top, which the walk also reaches.
func (f files) quota() (cpus float64, throttled int) {
	for line := range strings.Lines(f.Text("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), "cpu") {
			continue
		}
		for group, more := path.Join("/", fields[2]), true; more; group, more = path.Dir(group), group != "/" {
			dir := path.Join("sys/fs/cgroup", group)
			setting := f.Text(dir, "cpu.max")
			if version1 := fields[1] != ""; version1 {
				dir = path.Join("sys/fs/cgroup/cpu", group)
				setting = f.Text(dir, "cpu.cfs_quota_us") + " " + f.Text(dir, "cpu.cfs_period_us")
			}
			var time, period float64
			_, err := fmt.Sscan(setting, &time, &period)
			if err == nil && time > 0 && period > 0 && (cpus == 0 || time/period < cpus) {
				cpus = time / period
				throttled, _ = strconv.Atoi(sysfs.After(f.Text(dir, "cpu.stat"), "nr_throttled "))
			}
		}
	}
	return cpus, throttled
}
