package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/testnet"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError) // A warning of a peer that was killed would split a line of results.
	testproc.Serve(map[string]func([]string) error{
		"echo": echo, "sleep": sleep, "member": member, "bytes": testnet.Role(echoBytes), "http": testnet.Role(echoHTTP),
		"streams": testnet.Role(echoStreams), "tags": testnet.Role(echoTags), "calls": echoCalls,
		"handlers": serveHandlers, "copies": testnet.Role(receiveCopies),
	})
	m.Run()
}

// echo dials as many endpoints as it is told, and returns every message.
func echo(args []string) error {
	ctx := context.Background()
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	count, _ := strconv.Atoi(args[1])
	var ep *weft.Endpoint
	for range count {
		ep, err = node.Dial(ctx, args[0])
		if err != nil {
			return err
		}
	}
	buf := make([]byte, 2<<20)
	for {
		var st weft.Status
		if count == 1 {
			st, err = ep.Recv(ctx, 0, weft.Bytes(buf))
		} else {
			st, err = node.Recv(ctx, weft.Match{}, weft.Bytes(buf))
		}
		if err == nil {
			err = st.Peer.Send(ctx, 0, weft.Bytes(buf[:st.Len]))
		}
		if errors.Is(err, io.EOF) || errors.Is(err, weft.ErrPeerLost) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func ok(b *testing.B, err error) {
	if err != nil {
		b.Helper()
		b.Fatal(err)
	}
}

func onPaths(b *testing.B, bench func(*testing.B, *weft.Node)) {
	for _, path := range []string{"shm", "tcp"} {
		b.Run(path, func(b *testing.B) {
			node, err := weft.Open(weft.Config{Transports: []string{path}})
			ok(b, err)
			b.Cleanup(func() { _ = node.Close() })
			bench(b, node)
		})
	}
}

func connect(b *testing.B, node *weft.Node, count int, env ...string) (eps []*weft.Endpoint) {
	listener, err := node.Listen("127.0.0.1:0")
	ok(b, err)
	defer listener.Close()
	args := []string{listener.Addr().String(), strconv.Itoa(count)}
	testproc.Start(b, testproc.Spec{Role: "echo", Args: args, Env: env})
	for range count {
		ep, err := listener.Accept(b.Context())
		ok(b, err)
		eps = append(eps, ep)
	}
	return eps
}

func roundTrip(ctx context.Context, b *testing.B, ep *weft.Endpoint, buf []byte) {
	ok(b, ep.Send(ctx, 0, weft.Bytes(buf)))
	_, err := ep.Recv(ctx, 0, weft.Bytes(buf))
	ok(b, err)
}

func plainLoop(b *testing.B, node *weft.Node) {
	ep, ctx, buf := connect(b, node, 1)[0], b.Context(), make([]byte, 8)
	b.ReportAllocs()
	for b.Loop() {
		roundTrip(ctx, b, ep, buf)
	}
	b.ReportMetric(float64(b.Elapsed())/float64(2*b.N), "ns/one-way")
}

// BenchmarkPlainLoop is a user's ping-pong: no pinning and no settings.
func BenchmarkPlainLoop(b *testing.B) { onPaths(b, plainLoop) }

// BenchmarkBesideAParkedReceive is the plain loop while another goroutine waits on the same node for a message
// that does not come.
func BenchmarkBesideAParkedReceive(b *testing.B) {
	onPaths(b, func(b *testing.B, node *weft.Node) {
		other := connect(b, node, 1)[0]
		go func() { _, _ = other.Recv(b.Context(), 1, weft.Buffer{}) }()
		plainLoop(b, node)
	})
}

// BenchmarkBesideASteadyReceiver is a large round trip in the background, while
// the program takes a message from another endpoint every 60 µs and never waits.
func BenchmarkBesideASteadyReceiver(b *testing.B) {
	onPaths(b, func(b *testing.B, node *weft.Node) {
		ctx, bulk, buf := b.Context(), connect(b, node, 1)[0], weft.Bytes(make([]byte, 2<<20))
		listener, err := node.Listen("127.0.0.1:0")
		ok(b, err)
		feed, err := node.Dial(ctx, listener.Addr().String())
		ok(b, err)
		fed, err := listener.Accept(ctx)
		ok(b, err)
		var stop atomic.Bool
		var steady sync.WaitGroup
		steady.Go(func() {
			for !stop.Load() && feed.Send(ctx, 0, weft.Buffer{}) == nil {
				_, _ = fed.Recv(ctx, 0, weft.Buffer{}) // A fault also fails the next send.
				for began := time.Now(); time.Since(began) < 60*time.Microsecond; {
					continue
				}
			}
		})
		defer steady.Wait()
		defer stop.Store(true)
		var tx, rx weft.Request
		for b.Loop() {
			ok(b, errors.Join(bulk.StartRecv(&rx, weft.Match{}, buf), bulk.StartSend(&tx, 0, buf)))
			for !rx.Done() {
				time.Sleep(time.Millisecond)
			}
			ok(b, weft.WaitAll(ctx, &tx, &rx))
		}
	})
}

// BenchmarkSharedCPU is the plain loop with both processes on one CPU.
func BenchmarkSharedCPU(b *testing.B) {
	var allowed unix.CPUSet
	ok(b, unix.SchedGetaffinity(0, &allowed))
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	ok(b, sys.SetAffinity(cpus[:1]))
	defer func() { ok(b, sys.SetAffinity(cpus)) }()
	onPaths(b, plainLoop)
}

// BenchmarkIdle reports what endpoints cost once they have each carried
// enough to touch all their buffers and then gone quiet.
func BenchmarkIdle(b *testing.B) {
	for _, count := range []int{100, 1000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			onPaths(b, func(b *testing.B, node *weft.Node) {
				buf := bytes.Repeat([]byte{1}, 2<<20)
				before := resident(b)
				for _, ep := range connect(b, node, count) {
					roundTrip(b.Context(), b, ep, buf)
					for range 600 {
						roundTrip(b.Context(), b, ep, buf[:8])
					}
				}
				go func() { _, _ = node.Recv(b.Context(), weft.Match{}, weft.Buffer{}) }()
				time.Sleep(2 * time.Second)
				after, used := resident(b), cpuTime(b)
				for b.Loop() {
					time.Sleep(2 * time.Second)
				}
				b.ReportMetric(100*float64(cpuTime(b)-used)/float64(b.Elapsed()), "%CPU")
				b.ReportMetric(float64(after-before)/float64(count), "KiB/endpoint")
				b.ReportMetric(0, "ns/op")
				runtime.KeepAlive(buf)
			})
		})
	}
}

// resident returns the process's resident set in KiB, including the memory that is shared with the peer.
func resident(b *testing.B) int {
	debug.FreeOSMemory()
	return testproc.Sum(b, "/proc/self/status", "VmRSS")
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	ok(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// sleep is a child process that fills a buffer, prints its address, and waits.
func sleep(args []string) error {
	size, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	buf := bytes.Repeat([]byte{1}, size)
	fmt.Printf("%p\n", buf)
	testproc.AwaitCue()
	runtime.KeepAlive(buf)
	return nil
}

// BenchmarkSingleCopy measures the ceiling of a design that shm does not use: the receiver reads the sender's
// memory with process_vm_readv, with no protocol.
func BenchmarkSingleCopy(b *testing.B) {
	for _, size := range []int{64 << 10, 1 << 20, 64 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			child := testproc.Start(b, testproc.Spec{Role: "sleep", Args: []string{strconv.Itoa(size)}})
			address, err := strconv.ParseUint(child.Line(), 0, 64)
			ok(b, err)
			buf := bytes.Repeat([]byte{2}, size)
			local := []unix.Iovec{{Base: &buf[0]}}
			local[0].SetLen(size)
			remote := []unix.RemoteIovec{{Base: uintptr(address), Len: size}}
			for b.Loop() {
				_, err := unix.ProcessVMReadv(child.Pid(), local, remote, 0)
				ok(b, err)
			}
			b.ReportMetric(float64(b.N)*float64(size)/(1<<20)/b.Elapsed().Seconds(), "MiB/s")
		})
	}
}
