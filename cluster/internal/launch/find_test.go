package launch

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// setOnly gives the test these variables, and no other of any launcher.
func setOnly(t *testing.T, variables string) {
	t.Helper()
	launchers := regexp.MustCompile(`^(WEFT_|PMI|SLURM_|MASTER_|TORCH|JOB_|OMPI_|RANK$|(LOCAL_)?WORLD_SIZE$)`)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); launchers.MatchString(name) {
			t.Setenv(name, "")
		}
	}
	for entry := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	sessionUsed.Store(false)
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("the error is %v, and should say %q", err, text)
	}
}

// valueOf differs from rank to rank, and has bytes of every value if it is long enough.
func valueOf(rank, size int) []byte {
	value := make([]byte, size)
	for i := range value {
		value[i] = byte(rank + i + i/256)
	}
	return value
}

const (
	weft  = "WEFT_RENDEZVOUS=a.test:7 WEFT_SIZE=4 "
	torch = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=b.test MASTER_PORT=29500 "
)

func TestVariablesGiveThePlace(t *testing.T) {
	alone := Place{Launcher: "none", Size: 1, OneHost: true}
	environment := Place{Launcher: "environment", Rank: 3, Size: 4, Rendezvous: "a.test:7"}
	torchrun := func(rendezvous string, oneHost bool) Place {
		return Place{
			Launcher: "torchrun", Rank: 1, Size: 2, Rendezvous: rendezvous, OneHost: oneHost, NamedByEachHost: !oneHost,
		}
	}
	underAgent := torchrun("b.test:29501", false)
	underAgent.BorrowedPort, underAgent.Run = true, "id"
	for _, c := range []struct {
		variables string
		want      Place
	}{
		{"", alone},
		{"JOB_COMPLETION_INDEX=2", alone},
		{"SLURM_NTASKS=8 SLURM_PROCID=0 MASTER_ADDR=b.test", alone}, // a batch script itself
		{"SLURM_STEP_NUM_TASKS=1", alone},
		{weft + "WEFT_RANK=3", environment},
		{weft + "JOB_COMPLETION_INDEX=3", environment},
		{"WEFT_RENDEZVOUS=a.test:7 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 JOB_COMPLETION_INDEX=0", environment},
		{weft + "WEFT_RANK=3 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", environment},
		{weft + torch + "WEFT_RANK=3 JOB_COMPLETION_INDEX=1 PMI_FD=9 PMIX_NAMESPACE=n", environment},
		{torch + "PMI_FD=9 PMIX_NAMESPACE=n SLURM_STEP_NUM_TASKS=2", torchrun("b.test:29500", false)},
		{torch + "TORCHELASTIC_USE_AGENT_STORE=False LOCAL_WORLD_SIZE=1", torchrun("b.test:29500", false)},
		{torch + "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=id TORCHELASTIC_RESTART_COUNT=1", underAgent},
		{torch + "LOCAL_WORLD_SIZE=2", torchrun("127.0.0.1:29500", true)},
		{torch + "MASTER_ADDR=fe80::1%eth0", torchrun("[fe80::1%eth0]:29500", false)},
		{torch + "MASTER_ADDR=::1", torchrun("[::1]:29500", false)},
		{torch + "MASTER_ADDR=[::1]", torchrun("[::1]:29500", false)},
	} {
		setOnly(t, c.variables)
		if got, err := Find(t.Context()); got != c.want || err != nil {
			t.Errorf("%s: %+v, %v", c.variables, got, err)
		}
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for _, c := range [][2]string{
		{"WEFT_RANK=0", "WEFT_RENDEZVOUS and WEFT_SIZE must be set"},
		{weft, "WEFT_RANK must be set"},
		{weft + "WEFT_RANK=4", `WEFT_RANK is "4", and must be a number from 0 to 3, as WEFT_SIZE is 4`},
		{weft + "WEFT_RANK=-1", `WEFT_RANK is "-1"`},
		{weft + "JOB_COMPLETION_INDEX=one", `JOB_COMPLETION_INDEX is "one"`},
		{weft + "WEFT_RANK=0 WEFT_SIZE=0", `WEFT_SIZE is "0"`},
		{weft + "WEFT_RANK=0 WEFT_SIZE=99999999999", `WEFT_SIZE is "99999999999"`},
		{weft + "WEFT_RANK=0 WEFT_RENDEZVOUS=a.test", `WEFT_RENDEZVOUS is "a.test"`},
		{weft + "WEFT_RANK=0 WEFT_RENDEZVOUS=:7", `WEFT_RENDEZVOUS is ":7"`},
		{weft + "WEFT_RANK=0 WEFT_RENDEZVOUS=a.test:0", `WEFT_RENDEZVOUS is "a.test:0"`},
		{weft + "WEFT_RANK=0 WEFT_RENDEZVOUS=a.test:65536", `WEFT_RENDEZVOUS is "a.test:65536"`},
		{weft + "WEFT_RANK=0 WEFT_RENDEZVOUS=a.test/b:7", `WEFT_RENDEZVOUS is "a.test/b:7"`},
		{
			torch + "MASTER_ADDR=b.test:29500",
			`MASTER_ADDR is "b.test:29500", and must be a host's name or address, with no port`,
		},
		{torch + "MASTER_ADDR=tcp://b.test", `MASTER_ADDR is "tcp://b.test"`},
		{torch + "MASTER_ADDR=[]", `MASTER_ADDR is "[]"`},
		{"RANK=0 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT must be set"},
		{"WORLD_SIZE=2", "RANK is not set"},
		{torch + "RANK=2", `RANK is "2"`},
		{torch + "MASTER_PORT=http", `MASTER_PORT is "http"`},
		{torch + "MASTER_PORT=65535 TORCHELASTIC_USE_AGENT_STORE=True", "torchrun holds MASTER_PORT"},
		{"PMI_FD=9 PMI_RANK=0", `PMI_SIZE is ""`},
		{"PMI_FD=9 PMI_RANK=2 PMI_SIZE=2", `PMI_RANK is "2"`},
		{"PMI_FD=-1 PMI_RANK=0 PMI_SIZE=2", `PMI_FD is "-1"`},
		{"PMI_FD=999999 PMI_RANK=0 PMI_SIZE=2", "PMI_FD is 999999, which is no socket"},
		{"PMI_PORT=127.0.0.1", `PMI_PORT is "127.0.0.1"`},
		{"PMI_PORT=127.0.0.1:1", `PMI_ID is ""`},
		{"PMI_SIZE=2", "neither PMI_FD nor PMI_PORT"},
		{"PMIX_NAMESPACE=n PMI_FD=9 WEFT_LIBPMIX=/no/such/file", "pmix: libpmix cannot be opened (WEFT_LIBPMIX"},
		{"PMIX_NAMESPACE=n WEFT_LIBPMIX=libc.so.6", "WEFT_LIBPMIX names its file"},
		{"PMIX_NAMESPACE=n OMPI_COMM_WORLD_SIZE=2 WEFT_LIBPMIX=/no/such/file", "mpirun -x WEFT_RENDEZVOUS"},
		{"SLURM_STEP_NUM_TASKS=2", "--mpi=pmix or --mpi=pmi2"},
		{"SLURM_STEP_NUM_TASKS=two", `SLURM_STEP_NUM_TASKS is "two"`},
	} {
		setOnly(t, c[0])
		_, err := Find(t.Context())
		wantError(t, err, c[1])
	}
}
