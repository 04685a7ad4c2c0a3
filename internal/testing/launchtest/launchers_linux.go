// Package launchtest runs a test binary again as the ranks of a job, under real launchers.
package launchtest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Launcher is a command that starts a job, and keeps it alive when a rank leaves or dies.
type Launcher struct {
	Name      string
	Protocol  string // what launch.Find calls it
	FirstHost string // if set, the name of the first of two hosts, except under Slurm
	command   string // spaces separate its arguments
	env       []string

	contained bool // See InContainers.
}

// With returns a launcher whose ranks also have these variables.
func (l Launcher) With(variables ...string) Launcher {
	l.env = slices.Concat(l.env, variables)
	return l
}

// InSlurm reports whether scripts/test-slurm.sh is running this test.
func InSlurm() bool { return os.Getenv("WEFT_TEST_SLURM") != "" }

// Srun is srun on one node, with that plugin for MPI.
func Srun(plugin string) Launcher { return srun(plugin, "--nodes=1") }

func srun(plugin, flags string) Launcher {
	command := "srun --kill-on-bad-exit=0 --mpi=" + plugin + " " + flags
	return Launcher{Name: "srun-" + plugin, Protocol: strings.TrimSuffix(plugin, "2"), command: command}
}

const (
	hydra        = "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -iface lo -disable-auto-cleanup"
	openMPIFlags = " --allow-run-as-root --oversubscribe --bind-to none --enable-recovery" +
		" --mca orte_allowed_exit_without_sync 1"
)

// Each runs body as a parallel subtest for each launcher: Slurm's if InSlurm, and else the others.
func Each(t *testing.T, body func(*testing.T, Launcher)) {
	launchers := []Launcher{
		{Name: "mpiexec", Protocol: "pmi", command: hydra},
		{Name: "mpiexec-port", Protocol: "pmi", command: hydra + " -pmi-port"},
		{Name: "mpirun", Protocol: "pmix", command: "mpirun.openmpi" + openMPIFlags},
		{Name: "oshrun", Protocol: "pmix", command: "oshrun" + openMPIFlags},
	}
	if InSlurm() {
		launchers = []Launcher{Srun("pmi2"), Srun("pmix")}
	}
	each(t, launchers, body)
}

func each(t *testing.T, launchers []Launcher, body func(*testing.T, Launcher)) {
	t.Parallel()
	for _, l := range launchers {
		t.Run(l.Name, func(t *testing.T) {
			t.Parallel()
			body(t, l)
		})
	}
}

// Run starts size ranks in a role that Serve knows, and returns what each reported: nothing,
// if it died. Launchers listen on every interface, so the job has a network of its own.
func (l Launcher) Run(t *testing.T, size int, role string) (reports []string) {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	defer cancel()
	argv, dir := append(strings.Fields(l.command), "-n", strconv.Itoa(size)), t.TempDir()
	var head *testproc.Host
	if !InSlurm() {
		head = testproc.NewHost(t)
		head.Run("ip link set dev lo up")
	}
	if i := slices.Index(argv, agentWord); i >= 0 {
		argv[i] = l.addHosts(t, head, dir)
	}
	if strings.HasPrefix(l.command, "mpiexec.hydra") {
		// It kills the job when a signal ends one of its own children, whatever its flags.
		argv = append(argv, "sh", "-c", `"$0" "$@"; exit`)
	}
	if l.contained {
		argv = append(argv, "sh", "-c", `exec "$0" 10.3.0.$((PMI_RANK % 2 + 1)) "$@"`, l.addHosts(t, head, dir))
	}
	argv = slices.Concat(argv, []string{"env"}, l.env, []string{self})
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	if cmd.Err != nil {
		testproc.Skip(t, cmd.Err.Error())
	}
	// Two of Open MPI's launchers that share a TMPDIR remove each other's folders.
	cmd.Env = append(os.Environ(), roleVariable+"="+role, dirVariable+"="+dir, sizeVariable+"="+strconv.Itoa(size),
		"TMPDIR="+dir, "GORACE=atexit_sleep_ms=0")
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // it then ends its ranks
	cmd.WaitDelay = 10 * time.Second
	var out []byte
	run := func() { out, err = cmd.CombinedOutput() }
	if head == nil {
		run()
	} else {
		head.Do(run)
	}
	died := false
	for rank := range size {
		report, readErr := os.ReadFile(filepath.Join(dir, "report-"+strconv.Itoa(rank)))
		reports, died = append(reports, string(report)), died || readErr != nil
	}
	t.Logf("%s: %v\n%s", l.command, err, out)
	if ctx.Err() != nil || err != nil && !died {
		t.Fatalf("the launcher failed or did not end; the ranks reported %q", reports)
	}
	return reports
}
