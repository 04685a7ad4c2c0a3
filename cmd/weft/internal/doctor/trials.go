package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// trial is one of weft perf's tests, with every byte verified.
type trial struct {
	what string // What it sends, as a plural noun for messages.
	perf.Case
}

// trialTime ends a trial that has not yet reached its count of iterations.
const trialTime = 150 * time.Millisecond

func newTrial(what, test string, size int, count int64) trial {
	c := perf.Case{Test: test, Size: size, Threads: 1, Verify: true, Iterations: count, Duration: trialTime}
	return trial{what, c}
}

// between sets the kinds of memory of the two sides. Host memory is not pinned, since the server may have no GPU.
func (t trial) between(client, server string) trial {
	t.SendMemory, t.RecvMemory, t.Plain, t.Optional = client, server, true, server != perf.Host
	return t
}

// transferTrials cover each protocol and both directions. No size is a multiple of a word.
func transferTrials() []trial {
	return []trial{
		newTrial("round trips", "tag_lat", 61, 1000),
		newTrial("messages", "tag_bw", 6001, 4000),
		newTrial("round trips", "tag_lat", 4<<20+3, 8),
		newTrial("gets", "ucp_get", 256<<10+3, 50),
	}
}

// orderTrials are ping-pongs in which a side checks the data as soon as it sees the flag. Over verbs, the
// small puts travel as frames and the large ones as RDMA writes. Over shared memory, an allocated region is
// mapped and a registered one is served.
func orderTrials() []trial {
	registered := newTrial("puts with a signal", "put_signal_lat", 64<<10, 500)
	registered.Register = true
	return []trial{
		newTrial("puts with a signal", "put_signal_lat", 4<<10, 5000),
		registered,
		newTrial("puts with a signal", "put_signal_lat", 1<<20, 100),
		newTrial("puts with a fence and a flag", "ucp_put_lat", 4<<10, 5000),
		newTrial("puts with a fence and a flag", "ucp_put_lat", 1<<20, 100),
	}
}

// gpuTrials use this side's GPU of that ordinal.
func gpuTrials(ordinal int) []trial {
	gpu := cuda.OnDevice.String()
	trials := []trial{
		newTrial("messages from the GPU", "tag_bw", 1<<20, 32).between(gpu, perf.Host),
		newTrial("gets into the GPU", "ucp_get", 1<<20, 8).between(gpu, perf.Host),
		newTrial("round trips between GPU buffers", "tag_lat", 4<<10, 100).between(gpu, gpu),
		newTrial("round trips between GPU buffers", "tag_lat", 4<<20, 8).between(gpu, gpu),
		newTrial("puts with a signal between GPU buffers", "put_signal_lat", 1<<20, 50).between(gpu, gpu),
	}
	for i := range trials {
		trials[i].GPU = ordinal
	}
	return trials
}

// outcome is the result of a list of trials, which stops at the first that fails.
type outcome struct {
	results []results.Result
	refused error // Why the server refused some of the trials, if it did.
	failed  trial
	err     error

	// limit is the doctor's timeout, if the trial that failed had run into it.
	limit time.Duration
}

// trialRunner runs the trials on each path against one server.
type trialRunner struct {
	Options
	host   *host
	report func(...Finding)

	server *session.Examiner
	over   bool // The server has stopped answering, or a call on this side has hung.
}

func (e *trialRunner) local() bool { return e.Address == "" }

func (e *trialRunner) run(ctx context.Context) {
	c, address := check{"peer", e.Address}, e.Address
	if len(e.host.usablePaths()) == 0 {
		e.report(c.saw(Skipped, "no node can be opened with these settings"))
		return
	}
	if e.local() {
		var stop func()
		var err error
		address, err = withTimeout(ctx, e.Timeout, func() (address string, err error) {
			address, stop, err = e.Spawn()
			return address, err
		})
		if err != nil {
			e.report(c.saw(Failure, "a second process could not be started: %s", plain(err)).
				cure("It needs to run this program again, and to listen on 127.0.0.1: see ulimit -u and -n, and that lo is up. " +
					"Or give the address of a weft perf server."))
			return
		}
		defer stop()
		e.host.expectOwnCertificate()
	}
	var err error
	e.server, err = withTimeout(ctx, 3*e.Timeout+dialSlack, func() (*session.Examiner, error) {
		return session.Examine(ctx, address, e.Timeout)
	})
	if err != nil {
		var tcpErr error
		if timedOut(err) {
			tcpErr = probeTCP(ctx, address, min(e.Timeout, dialSlack))
		}
		e.report(judgeDial(c, address, err, tcpErr))
		return
	}
	defer e.server.Close()
	who := "weft perf answers"
	if e.local() {
		who = "a second process on this host, at " + address
	}
	e.report(c.saw(OK, "%s", who), judgeDefault(e.server.Path()))
	for _, path := range e.host.usablePaths() {
		e.examine(ctx, path)
	}
}

// dialSlack covers the time for which a refused connection is tried again.
const dialSlack = 5 * time.Second

// probeTCP tries a bare TCP connection. After a dial has timed out, it tells an unreachable port from a
// handshake that does not finish.
func probeTCP(ctx context.Context, address string, limit time.Duration) error {
	conn, err := (&net.Dialer{Timeout: limit}).DialContext(ctx, "tcp", address)
	if err == nil {
		conn.Close()
	}
	return err
}

func (e *trialRunner) examine(ctx context.Context, path string) {
	transfer := e.try(ctx, path, transferTrials())
	if errors.Is(transfer.err, errors.ErrUnsupported) {
		e.report(e.host.judgeNotConnected(path, transfer.err, e.local()))
		return
	}
	e.report(judgeTransfer(path, transfer))
	if transfer.err != nil {
		e.report(check{"order", path}.saw(Skipped, "it needs a transfer that works"))
		return
	}
	e.report(judgeRails(path, transfer)...)
	e.report(judgeOrder(path, e.try(ctx, path, orderTrials())))
	for ordinal, g := range e.host.gpus {
		if g.Mode == libcuda.Prohibited {
			continue
		}
		// The server uses its GPU 0. Routes from there to the other GPUs are the matter of tryGPUPeers.
		trials := gpuTrials(ordinal)
		if ordinal > 0 || g.Mode == libcuda.Exclusive && (e.local() || path == "shm") {
			trials = slices.DeleteFunc(trials, func(t trial) bool { return t.Optional })
		}
		e.report(e.host.judgeGPUTransfer(path, ordinal, e.try(ctx, path, trials)))
	}
}

var errNotTried = errors.New("it was not tried, since the examination has broken off")

func (e *trialRunner) try(ctx context.Context, path string, trials []trial) (o outcome) {
	if e.over {
		return outcome{err: errNotTried}
	}
	for _, t := range trials {
		t.Transport = path
		// Try returns within twice the timeout, unless it hangs in a driver.
		began := time.Now()
		r, err := withTimeout(ctx, 3*e.Timeout, func() (results.Result, error) { return e.server.Try(ctx, t.Case) })
		switch {
		case errors.Is(err, session.ErrRefused):
			o.refused = err
		case err != nil:
			e.over = errors.Is(err, session.ErrOver) || errors.As(err, new(hungError))
			o.failed, o.err = t, err
			// The error may be only the server's view of a trial that this side has broken off.
			if time.Since(began) >= e.Timeout {
				o.limit = e.Timeout
			}
			return o
		default:
			o.results = append(o.results, r)
		}
	}
	return o
}

func (t trial) String() string { return fmt.Sprintf("%s of %d bytes", t.what, t.Size) }
