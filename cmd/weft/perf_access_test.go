package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/relaytest"
)

const (
	testSecret = "7c1d-the-secret-of-these-tests"
	withSecret = "WEFT_SECRET=" + testSecret + " "
)

// says requires words in the next line of standard error.
func (c *command) says(words ...string) {
	c.Helper()
	line, _ := c.stderr.ReadString('\n')
	for _, w := range words {
		if !strings.Contains(line, w) || strings.Contains(line, testSecret) {
			c.Fatalf("%v said %q, want %q", c.cmd.Args[1:], line, w)
		}
	}
}

// fails requires that a client fails, with these words.
func fails(t *testing.T, line, words string) {
	t.Helper()
	if text := start(t, line).wait(exitFailed); !strings.Contains(text, words) || strings.Contains(text, testSecret) {
		t.Fatalf("%s said %q, want %q", line, text, words)
	}
}

// call connects to a port of this host's, and writes text.
func call(t *testing.T, port, text string) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", "127.0.0.1:"+port)
	if err == nil {
		t.Cleanup(func() { conn.Close() })
		_, err = io.WriteString(conn, text)
	}
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func TestServerSaysWhoMayConnect(t *testing.T) {
	for env, want := range map[string]string{
		"": "Anyone who can reach that port", withSecret: "Only a client with the same credentials",
	} {
		server := start(t, env+"perf -p 0")
		server.says(want)
		_ = server.cmd.Process.Signal(os.Interrupt)
		server.wait(exitInterrupted)
	}
}

func TestOpenServerOutlivesStrangersAndRefusedRequests(t *testing.T) {
	server, port := startServer(t, "ucx_perftest --max-memory 100M")
	client := "perf 127.0.0.1 -t tag_bw -n 3 -w 0 -p " + port
	call(t, port, "")
	call(t, port, "").Close()
	server.says("Turned away 127.0.0.1:", "hung up")
	call(t, port, "GET / HTTP/1.1\r\n\r\n")
	server.says("does not speak Weft")
	fails(t, withSecret+client, "the peer has no credentials")
	server.says("the peer has a secret")

	node, err := weft.Open(weft.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	dial := func() *weft.Endpoint {
		ep, err := node.Dial(t.Context(), "127.0.0.1:"+port)
		if err != nil {
			t.Fatal(err)
		}
		return ep
	}
	if err := dial().Send(t.Context(), 1, weft.Buffer{}); err != nil {
		t.Fatal(err)
	}
	server.says("is not weft perf")

	for _, flags := range []string{" -s 60M", " -T 3"} {
		fails(t, client+flags, "the server allows 100 MiB; its --max-memory")
		server.says("Turned away", "allows 100 MiB")
	}
	for range 17 { // This is one more than the server keeps while they are silent.
		dial()
	}
	server.says("asked for no test")
	output(t, client)
	server.wait(0)
	if strings.Count(server.stdout.String(), "Accepted") != 1 || strings.Contains(server.stdout.String(), "Turned") {
		t.Errorf("the server printed\n%s", &server.stdout)
	}
}

func TestServerOutlivesASweepThatPassesItsLimit(t *testing.T) {
	server, port := startServer(t, "perf --max-memory 100M")
	client := "perf 127.0.0.1 -t tag_bw -n 3 -w 0 -p " + port
	fails(t, client+" --sizes 8,60M", "--max-memory")
	server.says("Turned away", "allows 100 MiB")
	output(t, client)
	server.wait(0)
}

func TestServerTakesOnlyAClientWithItsCredentials(t *testing.T) {
	files := func() string { return strings.Join(authtest.NewAuthority(t).Env("a"), " ") + " " }
	for right, wrong := range map[string]string{
		withSecret: "WEFT_SECRET=another-secret-of-these-tests ", files(): files(),
	} {
		server, port := startServer(t, right+"WEFT_TRANSPORTS=tcp ucx_perftest")
		proxy := relaytest.StartTap(t, "127.0.0.1:"+port)
		client := "perf -t tag_lat -n 3 --json " + proxy.Address
		for _, env := range []string{"", wrong} {
			fails(t, env+client, "credentials refused")
			server.says("Turned away", "credentials refused")
		}
		r := output(t, right+client).results()
		if !slices.Contains(r[0].Options, "encrypted") || proxy.Saw("tag_lat") || proxy.Saw(testSecret) {
			t.Errorf("the run could be read, or does not say that it is encrypted: %+v", r)
		}
		server.wait(0)
		if !strings.Contains(server.stdout.String(), "| Encryption:   AES-128-GCM") {
			t.Errorf("the banner is\n%s", &server.stdout)
		}
	}
}

func TestReportsSayEncryptedAndHoldNoSecret(t *testing.T) {
	for _, flags := range []string{"--spawn", "-l -t tag_bw"} {
		dir := t.TempDir()
		json, html := filepath.Join(dir, "a.json"), filepath.Join(dir, "a.html")
		const format = "%sWEFT_ENCRYPT=1 WEFT_TRANSPORTS=tcp perf %s -n 2 -w 0 --save %s --html %s"
		texts := []string{output(t, fmt.Sprintf(format, withSecret, flags, json, html)).stdout.String()}
		for _, path := range []string{json, html} {
			text, _ := os.ReadFile(path)
			texts = append(texts, string(text))
		}
		for _, text := range texts {
			if !strings.Contains(text, "encrypted") || strings.Contains(text, testSecret) {
				t.Errorf("%s wrote\n%s", flags, text)
			}
		}
	}
}
