package hosts

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

var (
	peerName = os.Getenv("WEFT_TEST_PEER")
	inGuests = os.Getenv("WEFT_TEST_VM") != ""
)

// interrupted ends at a signal, so that the running test fails and restores what it has changed.
var interrupted context.Context

// sharedSettings are the variables that the second host gets from the first. Neither uses any other setting.
var sharedSettings = []string{
	"WEFT_TRANSPORTS", "WEFT_DEVICES", "WEFT_RAILS", "WEFT_RAIL_TIMEOUT", "WEFT_RELAXED_ORDERING",
	"WEFT_TRAFFIC_CLASS", "WEFT_SERVICE_LEVEL", "WEFT_PARTITION_KEY", "WEFT_HANDSHAKE_TIMEOUT",
}

// peerArgument begins the command line of the second host's process. Its settings follow.
const peerArgument = "peer"

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError) // The tests lose rails on purpose.
	if len(os.Args) > 1 && os.Args[1] == peerArgument {
		useOnly(os.Args[2:])
		if err := runPeer(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	useOnly(settings())
	var stop func()
	interrupted, stop = signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // Nor may the loss of its reader end the process.
	m.Run()
}

// settings returns the shared settings that are set, as NAME=VALUE.
func settings() (all []string) {
	for _, name := range sharedSettings {
		if value := os.Getenv(name); value != "" {
			all = append(all, name+"="+value)
		}
	}
	return all
}

// useOnly replaces Weft's settings in the environment.
func useOnly(settings []string) {
	testproc.ClearSettings()
	for _, s := range settings {
		name, value, _ := strings.Cut(s, "=")
		_ = os.Setenv(name, value) // The name is valid.
	}
}

// runPeer is the second host's process. It reads a secret, prints the port where it listens, and serves one
// endpoint until its input ends.
func runPeer() error {
	input := bufio.NewReader(os.Stdin)
	secret, err := input.ReadString('\n')
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, input) // An error ends the input too.
		cancel()
	}()
	s, err := openSide(strings.TrimSpace(secret))
	if err != nil {
		return err
	}
	defer func() { _ = s.node.Close() }() // The endpoint's state is the outcome.
	l, err := s.node.Listen(":0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr().(*net.TCPAddr).Port)
	ep, err := l.Accept(ctx)
	if err != nil {
		return err
	}
	if err := s.begin(ctx, ep); err != nil {
		return err
	}
	<-ctx.Done()
	return ep.Err()
}
