package launch

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/cluster/internal/launch/pmi"
)

// hangUp ends a scripted reply that the server follows by closing the connection.
const hangUp = "\x04"

// server is a PMI server for one job.
type server struct {
	size, maxValue int
	script         map[string]string // replies that replace its own, by command

	mu      sync.Mutex
	store   map[string]string // keys and names
	waiting []net.Conn
	counts  map[string]int // of requests, by command
}

func newServer(size int, script map[string]string) *server {
	return &server{size: size, maxValue: 1024, script: script, store: map[string]string{}, counts: map[string]int{}}
}

// inherit sets the variables of a rank, and returns its descriptor.
func (s *server) inherit(t *testing.T, rank int) int {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(fds[0]), "server")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	go s.serve(conn)
	setOnly(t, fmt.Sprintf("PMI_FD=%d PMI_RANK=%d PMI_SIZE=%d", fds[1], rank, s.size))
	return fds[1]
}

func (s *server) find(t *testing.T, rank int) Place {
	t.Helper()
	s.inherit(t, rank)
	place, err := Find(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = place.Store.Close() })
	return place
}

// connect returns a rank's store on a pipe. Unlike a socket, that lets package synctest advance its clock.
func (s *server) connect(t *testing.T, rank int) *pmiStore {
	t.Helper()
	near, far := net.Pipe()
	go s.serve(far)
	store := &pmiStore{client: pmi.NewClient(near), rank: rank, size: s.size}
	t.Cleanup(func() { _ = store.Close() })
	if err := store.client.Init(t.Context()); err != nil {
		t.Fatal(err)
	}
	return store
}

func (s *server) serve(conn net.Conn) {
	defer conn.Close()
	for lines := bufio.NewScanner(conn); lines.Scan() && len(lines.Text()) < 1024; {
		request := map[string]string{}
		for word := range strings.FieldsSeq(lines.Text()) {
			key, value, _ := strings.Cut(word, "=")
			request[key] = value
		}
		reply, last := strings.CutSuffix(s.answer(conn, request), hangUp)
		if _, err := io.WriteString(conn, reply); err != nil || last {
			return
		}
	}
}

func (s *server) answer(conn net.Conn, r map[string]string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[r["cmd"]]++
	if reply, ok := s.script[r["cmd"]]; ok {
		return reply
	}
	switch r["cmd"] {
	case "init":
		return "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n"
	case "get_maxes":
		return fmt.Sprintf("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=%d\n", s.maxValue)
	case "get_my_kvsname":
		return "cmd=my_kvsname kvsname=job\n"
	case "put":
		if len(r["value"]) >= s.maxValue {
			return "cmd=put_result rc=-1 msg=too_long\n"
		}
		s.store[r["key"]] = r["value"]
		return "cmd=put_result rc=0\n"
	case "get":
		if value, ok := s.store[r["key"]]; ok {
			return "cmd=get_result rc=0 value=" + value + "\n"
		}
		return "cmd=get_result rc=1\n"
	case "publish_name":
		s.store[r["service"]] = r["port"]
		return "cmd=publish_result info=ok\n"
	case "lookup_name":
		if port, ok := s.store[r["service"]]; ok {
			return "cmd=lookup_result info=ok port=" + port + "\n"
		}
		return "cmd=lookup_result info=fail\n"
	case "barrier_in":
		s.waiting = append(s.waiting, conn)
		if len(s.waiting) == s.size {
			for _, c := range s.waiting {
				_, _ = io.WriteString(c, "cmd=barrier_out\n")
			}
		}
		return ""
	case "finalize":
		return "cmd=finalize_ack\n"
	}
	return hangUp
}

func (s *server) count(command string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[command]
}
