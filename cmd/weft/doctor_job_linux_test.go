package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cmd/weft/internal/doctor"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const (
	hydra   = "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -iface lo"
	openMPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --quiet"
)

// launch starts a command in a network of its own, since launchers listen on every interface. In the script that
// is its last argument, "$0" is weft.
func launch(t *testing.T, line, script string) *command {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	args := append(strings.Fields(line), "sh", "-c", script, os.Args[0])
	c := &command{T: t, cmd: exec.CommandContext(ctx, args[0], args[1:]...)}
	if c.cmd.Err != nil {
		testproc.Skip(t, c.cmd.Err.Error())
	}
	c.cmd.Env = append(strings.Fields(noHardware), asCommand+"=1", "GORACE=atexit_sleep_ms=0",
		"PATH="+os.Getenv("PATH"), "TMPDIR="+t.TempDir())
	c.cmd.Stdout, c.cmd.Cancel = &c.stdout, func() error { return c.cmd.Process.Signal(syscall.SIGTERM) }
	stderr, err := c.cmd.StderrPipe()
	host := testproc.NewHost(t)
	host.Run("ip link set dev lo up")
	host.Do(func() { err = errors.Join(err, c.cmd.Start()) })
	if err != nil {
		t.Fatal(err)
	}
	c.stderr = bufio.NewReader(stderr)
	return c
}

const execDoctor = `exec "$0" ` + patient

func TestDoctorUnderLaunchersGivesOneReport(t *testing.T) {
	t.Parallel()
	for _, launcher := range []string{hydra, openMPI} {
		c := launch(t, launcher+" -n 3", execDoctor+"--json")
		c.finds(0, "ok ranks", "ok transfer tcp", "ok same-settings")
		r := c.report()
		ranTrials := slices.DeleteFunc(r.Findings, func(f doctor.Finding) bool { return f.Check != "peer" })
		if len(r.Ranks) != 3 || len(ranTrials) != 1 || len(ranTrials[0].Ranks) != 1 {
			t.Errorf("under %s, the report is\n%s", launcher, &c.stdout)
		}
	}
}

func TestDoctorNamesTheHostThatDiffers(t *testing.T) {
	t.Parallel()
	const script = `hostname node$PMI_RANK; [ $PMI_RANK != 1 ] || export WEFT_STRIPES=2
		[ $PMI_RANK != 2 ] || ulimit -n 900; export WEFT_TRANSPORTS=tcp; ` + execDoctor
	c := launch(t, hydra+" -n 3 unshare --uts", script)
	c.wait(exitUnlike)
	text := strings.Join(strings.Fields(c.stdout.String()), " ")
	for _, want := range []string{
		"A job of 3 ranks on 3 hosts", "WARNING open-files node2: ", "ok transfer tcp: on 3 of 3 hosts",
		"WARNING same-settings WEFT_STRIPES: rank 1 on node1: 2; the other 2: unset", "No failure, 1 difference",
	} {
		if strings.Count(text, want) != 1 {
			t.Errorf("%q is not once in\n%s", want, &c.stdout)
		}
	}
}

// A rank that never joins costs a timeout, which must be far longer than a loaded machine holds up the others.
func TestDoctorNamesAnAbsentRank(t *testing.T) {
	t.Parallel()
	const script = `[ $PMI_RANK != 1 ] || exec sleep 16; WEFT_JOIN_TIMEOUT=8s ` + execDoctor + "--json"
	launch(t, hydra+" -n 3", script).finds(exitFailed, "failure join|rank 1 has not arrived", "ok transfer tcp")
}

func TestDoctorGoesOnPastAbsentStuckAndLostRanks(t *testing.T) {
	t.Parallel()
	testproc.Isolate(t, func(*testproc.Host) {
		const rendezvous, size = "127.0.0.1:7000", 6
		secret := strings.Repeat("mesh", 8)
		var ranks []*command
		for rank := range 2 {
			const line = "%s WEFT_SECRET=%s WEFT_RENDEZVOUS=%s WEFT_RANK=%d WEFT_SIZE=%d doctor --json --timeout 8s"
			ranks = append(ranks, start(t, fmt.Sprintf(line, noHardware, secret, rendezvous, rank, size)))
		}
		// Ranks 2 and 3 join and say nothing, rank 4 joins and leaves, and rank 5 never comes.
		for rank := 2; rank < 5; rank++ {
			go func() {
				cfg := cluster.Config{Rendezvous: rendezvous, Rank: rank, Size: size}
				cfg.Node = weft.Config{Secret: weft.Secret(secret), Transports: []string{"tcp"}}
				job, err := cluster.Join(t.Context(), cfg)
				if err != nil {
					return // The report then has the rank as absent.
				}
				if _, err := job.Endpoint(t.Context(), 0); err == nil && rank < 4 {
					<-t.Context().Done()
				}
				job.Abort()
			}()
		}
		ranks[0].finds(exitFailed, "failure ranks|did not answer rank 0 for 8s", "failure ranks|never joined", "ok ranks")
		var statuses []doctor.RankStatus
		for _, r := range ranks[0].report().Ranks {
			statuses = append(statuses, r.Status)
		}
		if got := fmt.Sprint(statuses); got != "[ok ok silent silent lost absent]" {
			t.Errorf("the ranks are %s in\n%s", got, &ranks[0].stdout)
		}
		if text := ranks[1].wait(0); text != "" || ranks[1].stdout.Len() > 0 {
			t.Errorf("rank 1 printed %q and %q", &ranks[1].stdout, text)
		}
	})
}

// The timeout is longer than the test's patience, so a doctor that waited for other ranks would fail it.
func TestDoctorInABatchJobsShellWaitsForNobody(t *testing.T) {
	t.Parallel()
	script := fmt.Sprintf(`WEFT_TRANSPORTS=tcp exec "$0" doctor --json --timeout %v`, testproc.Patience+time.Minute)
	for variables, want := range map[string]string{
		"SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0 RANK=0 WORLD_SIZE=16 MASTER_ADDR=127.0.0.1 MASTER_PORT=7000 " +
			"WEFT_RENDEZVOUS=127.0.0.1:7001 WEFT_SIZE=16": "note join|only this host",
		"PMI_FD=99 PMI_RANK=0 PMI_SIZE=16": "warning join|PMI_FD is 99",
	} {
		launch(t, "env "+variables, script).finds(0, want, "ok order tcp")
	}
	launch(t, hydra+" -n 2", `[ $PMI_RANK = 0 ] || exit 0; `+script+" --alone").finds(0, "ok order tcp")

	// An interactive shell under a launcher has all of a rank's variables, and a terminal.
	launch(t, hydra+" -n 2", `[ $PMI_RANK = 0 ] || exit 0; `+script+" </dev/ptmx").finds(0, "note join|PMI_SIZE")
}
