package doctor

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft/cluster"
)

// ownHosts is a job in which each rank has a host to itself.
type ownHosts struct{ *cluster.Job }

func (ownHosts) Host(rank int) string { return fmt.Sprint("node", rank) }

// Rank 1 has a step that hangs, and so makes no finding for as long as rank 0 waits for a record.
func TestARankWhoseStepHangsStillReports(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for a timeout")
	}
	t.Setenv("WEFT_TRANSPORTS", "tcp")
	hanging := func() (string, func(), error) {
		<-t.Context().Done()
		return "", func() {}, t.Context().Err()
	}
	var other sync.WaitGroup
	cfg := cluster.Config{Rendezvous: "127.0.0.1:0", Size: 2}
	cfg.Listening = func(at net.Addr) {
		other.Go(func() {
			job, err := cluster.Join(t.Context(), cluster.Config{Rendezvous: at.String(), Rank: 1, Size: 2})
			if err == nil {
				err = errors.Join(Serve(t.Context(), ownHosts{job}, Options{Spawn: hanging, Timeout: time.Hour}), job.Close())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	job, err := cluster.Join(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer job.Abort()
	ranks := Gather(t.Context(), ownHosts{job}, Options{Spawn: hanging, Timeout: 6 * time.Second})
	other.Wait()
	findings := slices.DeleteFunc(Judge(ranks), func(f Finding) bool { return f.Check != "peer" && f.Check != "ranks" })
	expect(t, findings, "failure peer|has not returned after 6s (see --timeout)", "ok ranks")
	if len(findings) != 2 || len(findings[1].Hosts) != 2 {
		t.Errorf("%#v", findings)
	}
}
