package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/relaytest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestSpawnedServerHasTheSecretOnNoCommandLine(t *testing.T) {
	c := start(t, withSecret+"perf --spawn -t tag_lat -n 0 -w 0")
	c.awaitTraffic()
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", c.cmd.Process.Pid))
	var lines []byte
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for pid := range strings.FieldsSeq(string(children)) {
			line, _ := os.ReadFile("/proc/" + pid + "/cmdline")
			lines = append(lines, line...)
		}
	}
	c.ctrlC()
	c.wait(exitInterrupted)
	if !strings.Contains(string(lines), "--spawned") || strings.Contains(string(lines), testSecret) {
		t.Errorf("the child's command line is %q", lines)
	}
}

// overNullVerbs returns a command line whose writes go nowhere.
func overNullVerbs(t *testing.T) string {
	t.Helper()
	library := filepath.Join(t.TempDir(), "null.so")
	out, err := exec.Command("cc", "-shared", "-fPIC", "-o", library, "../../bench/testdata/null.c").CombinedOutput()
	if err != nil {
		testproc.Skip(t, fmt.Sprintf("it needs a C compiler and libibverbs's headers: %v\n%s", err, out))
	}
	return "WEFT_LIBIBVERBS=" + library + " ib_write_bw -n 10 -s 8"
}

// startIBServer finds a free port, which another process may take first.
func startIBServer(t *testing.T, line, audience string) (*command, string) {
	t.Helper()
	for range 10 {
		l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		_, port, _ := net.SplitHostPort(l.Addr().String())
		_ = l.Close()
		server := start(t, line+" -p "+port)
		text, _ := server.stderr.ReadString('\n')
		if strings.Contains(text, audience) {
			return server, port
		}
		server.wait(exitFailed)
		if !strings.Contains(text, "in use") {
			t.Fatalf("the server said %q", text)
		}
	}
	t.Fatal("no port stayed free")
	return nil, ""
}

func TestOpenIBServerOutlivesStrangersAndRefusedRequests(t *testing.T) {
	line := overNullVerbs(t) + " --timeout 1h" // A client that had to wait for a stranger would then fail the test.
	server, port := startIBServer(t, line+" --max-memory 100M", "Anyone who can reach that port")
	client := line + " 127.0.0.1 -p " + port
	call(t, port, "")
	call(t, port, "").Close()
	server.says("Turned away 127.0.0.1:", "hung up")
	call(t, port, "GET / HTTP/1.1\r\n\r\n")
	server.says("not perftest")
	fails(t, withSecret+client, "the peer has no credentials")
	server.says("the peer has a secret")
	fails(t, client+" -s 1M", "the size (-s) is 1048576 here and 8")
	server.says("the size (-s) is 8 here and 1048576")

	greedy := call(t, port, "6.06"+strings.Repeat("\x00", 12))
	_, _ = io.ReadFull(greedy, make([]byte, 16))
	_, _ = greedy.Write([]byte{4, 0, 0, 0})
	server.says("would make the buffers 128 MiB, and --max-memory allows 100 MiB")

	output(t, client)
	text := server.wait(0)
	if text != "" || len(rowLine.FindAllString(server.stdout.String(), -1)) != 1 ||
		strings.Count(server.stdout.String(), "Waiting") != 1 {
		t.Errorf("the server printed\n%s%s", &server.stdout, text)
	}
}

func TestIBServerShowsItsQueuesOnlyToAClientWithItsCredentials(t *testing.T) {
	line := overNullVerbs(t)
	const record = ":00000000\x00" // A queue pair's record ends with this.
	files := func() string { return strings.Join(authtest.NewAuthority(t).Env("a"), " ") + " " }
	for right, wrong := range map[string]string{
		"": "", withSecret: "WEFT_SECRET=another-secret-of-these-tests ", files(): files(),
	} {
		audience := map[bool]string{true: "Anyone", false: "Only a client"}[right == ""]
		server, port := startIBServer(t, right+line, audience)
		proxy := relaytest.StartTap(t, "127.0.0.1:"+port)
		client := line + " " + strings.Replace(proxy.Address, ":", " -p ", 1)
		if right != "" {
			fails(t, client, "the server has a secret or TLS, and this end has none")
			server.says("offered no credentials")
			fails(t, wrong+client, "credentials refused")
			server.says("credentials refused")
		}
		file := filepath.Join(t.TempDir(), "a.json")
		output(t, right+client+" --out_json_file "+file)
		server.wait(0)
		saved, err := os.ReadFile(file)
		leaked := proxy.Saw(testSecret) || strings.Contains(string(saved), testSecret)
		if err != nil || proxy.Saw(record) != (right == "") || leaked {
			t.Errorf("with %q, the wrong things could be seen: %v", right, err)
		}
	}
}

func TestIBProgramsIgnoreNoCredentials(t *testing.T) {
	fails(t, withSecret+"ib_send_bw -z", "nor does -z")
	fails(t, withSecret+"ib_send_bw -R", "-R does not go with a secret")
	fails(t, withSecret+"WEFT_ENCRYPT=1 ib_send_bw", "RDMA cannot be encrypted")
	fails(t, "WEFT_SECRET=short ib_send_bw", "short enough to guess")
	fails(t, "WEFT_SECRET_FILE=/dev/null ib_send_bw", "is blank")
}

func TestPerftestServerOutlivesTheWrongClient(t *testing.T) {
	inVM(t)
	const line = "ib_send_bw -n 20 -s 8"
	for _, c := range []struct{ right, program, wrong, want string }{
		{withSecret + line, stock, line, "offered no credentials"},
		{line + " -R", ours, line + " -R -s 1M", "the size (-s) is 8 here and 1048576"},
	} {
		server, refused := startPair(t, ours, c.right, c.program, c.wrong)
		<-refused.done
		if refused.cmd.ProcessState.Success() {
			t.Errorf("%s was served", c.wrong)
		}
		server.await("it said so", func() bool { return strings.Contains(server.err.String(), c.want) })
		startEnd(t, ours, fmt.Sprintf("%s -d rxe0 -p %s 192.0.2.1", c.right, server.cmd.Args[len(server.cmd.Args)-1])).ends(0)
		server.ends(0)
	}
	_, client := startPair(t, stock, line, ours, withSecret+line)
	client.ends(1, "both ends must be Weft")
}
