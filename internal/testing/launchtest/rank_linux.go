package launchtest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

const (
	roleVariable = "WEFT_TEST_JOB_ROLE"
	dirVariable  = "WEFT_TEST_JOB_DIR"
	sizeVariable = "WEFT_TEST_JOB_SIZE"
)

// Role is what a rank does. It is told its rank by other means than those under test.
type Role func(rank, size int) error

// Serve runs this process's role and exits, if Run started it. It reports the role's error,
// or "ok". Unlike testproc.Serve it ignores standard input, which launchers close.
func Serve(roles map[string]Role) {
	name := os.Getenv(roleVariable)
	if name == "" {
		return
	}
	if err := serve(roles[name], os.Getenv(dirVariable)); err != nil {
		fmt.Fprintf(os.Stderr, "role %s: %v\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func serve(role Role, dir string) error {
	name := cmp.Or(os.Getenv("PMIX_RANK"), os.Getenv("PMI_RANK"), os.Getenv("PMI_ID"), os.Getenv("SLURM_PROCID"))
	rank, rankErr := strconv.Atoi(name)
	size, sizeErr := strconv.Atoi(os.Getenv(sizeVariable))
	if err := errors.Join(rankErr, sizeErr, os.WriteFile(filepath.Join(dir, "started-"+name), nil, 0o600)); err != nil {
		return err
	}
	// The roles begin together, so that one with a short deadline misses no rank that is slow to start.
	for deadline := time.Now().Add(testproc.Patience); ; time.Sleep(10 * time.Millisecond) {
		if started, _ := filepath.Glob(filepath.Join(dir, "started-*")); len(started) == size {
			break
		}
		if time.Now().After(deadline) {
			return errors.New("the other ranks have not started")
		}
	}
	report := "ok"
	if err := role(rank, size); err != nil {
		report = err.Error()
	}
	return os.WriteFile(filepath.Join(dir, "report-"+name), []byte(report), 0o600)
}
