package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestPMIPassesAValueWithinTheServersLimit(t *testing.T) {
	for _, limit := range []int{17, 256, 1 << 20} {
		for _, size := range []int{0, 1, 12, maxValue} {
			s := newServer(3, nil)
			s.maxValue = limit
			var ranks sync.WaitGroup
			for rank := range s.size {
				store := s.find(t, rank).Store
				ranks.Go(func() {
					got, err := store.Share(t.Context(), valueOf(rank, size))
					if err := errors.Join(err, store.Close(), store.Close()); err != nil || !bytes.Equal(got, valueOf(0, size)) {
						t.Errorf("limit %d, size %d, rank %d: %x, %v", limit, size, rank, got, err)
					}
				})
			}
			ranks.Wait()
			if s.count("finalize") != s.size {
				t.Errorf("%d ranks took leave", s.count("finalize"))
			}
		}
	}
	_, err := newServer(1, nil).find(t, 0).Store.Share(t.Context(), valueOf(0, maxValue+1))
	wantError(t, err, "1025 bytes")
}

func TestPMIOneHostIsOnlyWhatTheMappingSays(t *testing.T) {
	for mapping, want := range map[string]bool{
		"(vector,(0,1,4))": true, "(vector,(0,1,1),(0,1,3))": true,
		"(vector,(0,2,2))": false, "(vector,(0,1,3),(1,1,1))": false, "(vector,(0,10,1))": false, "": false,
	} {
		s := newServer(4, map[string]string{"get": "cmd=get_result rc=0 value=" + mapping + "\n"})
		if got := s.find(t, 0).OneHost; got != want {
			t.Errorf("%q: %v", mapping, got)
		}
	}
}

func TestPMIBadRepliesAreErrors(t *testing.T) {
	const secret = "hunter2"
	for _, c := range [][3]string{
		{"init", hangUp, "init: the launcher closed the connection"},
		{"init", "cmd=response_to_init rc" + hangUp, "closed the connection"},
		{"init", "cmd=response_to_init rc=-1 msg=go_away\n", "refused: rc=-1 go_away"},
		{"init", "cmd=response_to_init rc=0 pmi_version=2\n", `version "2"`},
		{"init", "cmd=barrier_out\n", `"barrier_out" in place of response_to_init`},
		{"init", strings.Repeat("x", 1<<16), "more than 4096 bytes"},
		{"get_maxes", "cmd=maxes keylen_max=64 vallen_max=-1\n", `vallen_max as "-1"`},
		{"get_maxes", "cmd=maxes keylen_max=64 vallen_max=1\n", "vallen_max is 1"},
		{"get_maxes", "cmd=maxes vallen_max=1024\n", `keylen_max as ""`},
		{"get_maxes", "cmd=maxes keylen_max=2 vallen_max=1024\n", "keys of more than 1 bytes"},
		{"get_my_kvsname", "cmd=my_kvsname\n", "kvsname has 0 bytes"},
		{"get_my_kvsname", "cmd=my_kvsname kvsname=" + strings.Repeat("x", 300) + "\n", "kvsname has 300 bytes"},
		{"barrier_in", hangUp, "barrier_in: the launcher closed"},
		{"barrier_in", "cmd=barrier_out rc=1\n", "the barrier failed"},
		{"get", "value=" + secret + "\n", "no command"},
		{"get", "cmd=get_result value=" + secret + "\x1b\n", "not printable"},
		{"get", "cmd=get_result value=" + secret + " value=\n", "a field twice"},
		{"get", "cmd=get_result rc=1\n", "rank 0's address: get: the launcher refused"},
		{"get", "cmd=get_result\n", "damaged"},
		{"get", "cmd=get_result value=" + secret + "\n", "damaged"}, // it never ends
		{"get", "cmd=get_result value=" + secret + "!.\n", "damaged"},
		{"get", "cmd=get_result value=" + strings.Repeat("A", 2000) + ".\n", "1500 bytes"},
	} {
		script := map[string]string{"barrier_in": "cmd=barrier_out\n"}
		script[c[0]] = c[1]
		newServer(2, script).inherit(t, 1)
		place, err := Find(t.Context())
		if err == nil {
			_, err = place.Store.Share(t.Context(), nil)
			_ = place.Store.Close() // it fails too, if the connection has
		}
		wantError(t, err, c[2])
		if strings.Contains(fmt.Sprint(err), secret) {
			t.Errorf("%v quotes a value", err)
		}
	}
}

func TestPMIASilentServerHoldsNothingUp(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	newServer(2, map[string]string{"init": "cmd=half_a_li"}).inherit(t, 0)
	if _, err := Find(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Error(err)
	}
	synctest.Test(t, func(t *testing.T) {
		s := newServer(2, map[string]string{"finalize": ""})
		wantError(t, s.connect(t, 0).Close(), "finalize: the launcher has not answered")
	})
}

func TestPMIBarrierMayEndAheadOfAReply(t *testing.T) {
	for _, reply := range []string{"cmd=publish_result info=ok\n", "cmd=publish_result info=fail\n"} {
		s := newServer(2, map[string]string{"publish_name": "cmd=barrier_out\n" + reply})
		if _, err := s.find(t, 0).Store.Share(t.Context(), nil); err != nil {
			t.Error(err)
		}
	}
}

// shareInVain has the ranks wait for a minute of virtual time, and returns their errors.
func shareInVain(t *testing.T, s *server, ranks []int) []error {
	errs := make([]error, len(ranks))
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Minute, cancel)
		var waiting sync.WaitGroup
		for i, rank := range ranks {
			store := s.connect(t, rank)
			waiting.Go(func() { _, errs[i] = store.Share(ctx, nil) })
		}
		waiting.Wait()
	})
	return errs
}

func count(from, to int) (numbers []int) {
	for n := from; n < to; n++ {
		numbers = append(numbers, n)
	}
	return numbers
}

func TestPMINamesTheAbsent(t *testing.T) {
	for _, c := range []struct {
		size            int
		present, absent []int
	}{
		{5, []int{0, 2, 4}, []int{1, 3}},
		{3, []int{1, 2}, []int{0}},
		{1 << 20, []int{0}, count(1, 1+maxAbsent)},
	} {
		for _, err := range shareInVain(t, newServer(c.size, nil), c.present) {
			absent, ok := errors.AsType[*AbsentError](err)
			if !ok || !slices.Equal(absent.Ranks, c.absent) || !errors.Is(err, context.Canceled) {
				t.Errorf("with %v of %d: %v", c.present, c.size, err)
			}
		}
	}
}

// The ranks of a large job take seconds to start, and a small job's ranks announce themselves after half of one.
func TestPMIALargeJobStartsWithoutTheNameService(t *testing.T) {
	s := newServer(1000, nil)
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		var ranks sync.WaitGroup
		for rank := range s.size {
			store := s.connect(t, rank)
			time.Sleep(10 * time.Millisecond)
			ranks.Go(func() {
				if _, err := store.Share(ctx, nil); err != nil {
					t.Error(err)
				}
			})
		}
		ranks.Wait()
	})
	if n := s.count("publish_name"); n != 0 {
		t.Errorf("%d ranks announced themselves", n)
	}
}

func TestPMIARankThatIsCancelledEarlyBlamesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err := newServer(1000, nil).connect(t, 0).Share(ctx, nil)
		wantError(t, err, "not all 1000 ranks have arrived")
	})
}

func TestPMIOnlyOneRankSearchesForTheAbsent(t *testing.T) {
	s := newServer(64, nil)
	for _, err := range shareInVain(t, s, count(0, s.size-1)) {
		wantError(t, err, "ranks [63] have not")
	}
	if n := s.count("lookup_name"); n > (4+listLookups)*s.size {
		t.Errorf("%d look-ups", n)
	}
}

func TestPMIChecksAnOldListOfAbsentRanks(t *testing.T) {
	s := newServer(4, nil)
	s.store[arrivalName+"0.job"], s.store[absentName+".job"] = "1", "3,1,x,-1,3,9"
	for _, err := range shareInVain(t, s, []int{1, 2}) {
		wantError(t, err, "ranks [3] have not")
	}
}

func TestPMIWithoutANameServiceBlamesNobody(t *testing.T) {
	s := newServer(2, map[string]string{"publish_name": "cmd=publish_result rc=-1\n"})
	wantError(t, shareInVain(t, s, []int{0})[0], "not all 2 ranks have arrived")
}

func TestPMIDescriptorIsNotLeftToChildren(t *testing.T) {
	sockets := func() string {
		out, err := exec.Command("sh", "-c", `for f in /dev/fd/*; do if [ -S $f ]; then echo $f; fi; done`).Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(out)
	}
	before := sockets()
	newServer(1, nil).inherit(t, 0)
	if sockets() == before {
		t.Fatal("a child does not see the descriptor even at first")
	}
	place, err := Find(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if after := sockets(); after != before {
		t.Errorf("a child has %q", after)
	}
	if err := place.Store.Close(); err != nil {
		t.Error(err)
	}
	_, err = Find(t.Context())
	wantError(t, err, "has joined its job before")
}

func TestPMILeavesAnUninheritedSocketAlone(t *testing.T) {
	fd := newServer(1, nil).inherit(t, 0)
	unix.CloseOnExec(fd)
	_, err := Find(t.Context())
	wantError(t, err, "PMI_FD is "+strconv.Itoa(fd)+", which is no socket that this process inherited")
	if err := unix.Close(fd); err != nil {
		t.Error(err)
	}
}

func TestPMIPortRefusesARankPastTheSize(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	go func() {
		if conn, err := l.Accept(); err == nil {
			const reply = "cmd=initack\ncmd=set size=2\ncmd=set rank=2\ncmd=set debug=0\n"
			newServer(2, map[string]string{"initack": reply}).serve(conn)
		}
	}()
	setOnly(t, "PMI_ID=2 PMI_PORT="+l.Addr().String())
	_, err = Find(t.Context())
	wantError(t, err, "rank 2 of 2")
}
