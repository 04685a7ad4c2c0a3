package weft_test

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func (r *rig) snapshot(n *weft.Node) weft.Snapshot {
	r.Helper()
	s, err := n.Snapshot(r.ctx)
	r.ok(err)
	return s
}

// says waits until the node's snapshot has an operation whose line has all of words.
func (r *rig) says(n *weft.Node, words ...string) weft.Operation {
	r.Helper()
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		s := r.snapshot(n)
		for _, o := range s.Pending {
			if !slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(o.String(), w) }) {
				return o
			}
		}
		if time.Since(began) > testproc.Patience/6 {
			r.Fatalf("no operation has %q in\n%s", words, s)
		}
	}
}

// nodes is two nodes and their endpoints.
func (r *rig) nodes(cfg weft.Config) (x, y *weft.Node, a, b *weft.Endpoint) {
	r.Helper()
	x, y = r.open(cfg), r.open(cfg)
	a, b = r.join(x, y)
	return x, y, a, b
}

func TestSnapshotExplainsATagMismatch(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, b := r.nodes(weft.Config{})
		rx := r.startRecv(b, weft.Match{Tag: 7}, 8)
		r.says(y, b.String()+": receive for tag 7 has waited", "; no message from the peer is waiting")
		for id := range 3 {
			r.send(a, 8, id, 8)
		}
		r.says(y, "receive for tag 7", "; the peer's 3 unmatched messages carry tag 8")
		_, err := b.Recv(r.soon(), 7, weft.Buffer{})
		r.is(err, context.DeadlineExceeded, "(receive for tag 7: the peer's 3 unmatched messages carry tag 8)")
		_, err = rx.Wait(r.soon())
		r.is(err, context.DeadlineExceeded, "carry tag 8")
		_, err = weft.WaitAny(r.soon(), &rx.Request)
		r.is(err, context.DeadlineExceeded, "carry tag 8")
		_, err = y.Probe(r.soon(), weft.Match{Tag: 0x100, Ignore: 0xff})
		r.is(err, context.DeadlineExceeded, "probe for tag 0x100 ignoring 0xff: the node's 3 unmatched messages carry tag 8")

		// The sender learns from the peer what that is waiting for.
		tx := r.startSend(a, 9, 0, large)
		r.says(x, "send of 3145745 bytes with tag 9", "waits for its receive", "; the peer waits for tag 7")
		r.says(y, "the peer's 4 unmatched messages carry tags 8 and 9")

		// Looking has changed nothing.
		r.send(a, 7, 5, 8)
		r.got(rx, 5, 8)
		r.recv(b, 8, 0, 8)
		r.recv(b, 9, 0, large)
		r.wait(tx)
		if s := r.snapshot(y); len(s.Pending) != 0 || len(s.Endpoints) != 1 || s.Endpoints[0].Queues != (weft.Queues{Unmatched: 2, UnmatchedBytes: 16}) {
			r.Fatal(s)
		}
	})
}

func TestSnapshotExplainsWaitingForEachOtherOrForTheWrongPeer(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, b := r.nodes(weft.Config{})
		r.startRecv(a, weft.Match{Tag: 1}, 8)
		r.startRecv(b, weft.Match{Tag: 2}, 8)
		r.says(x, "receive for tag 1", "the peer is sending nothing, and itself waits for tag 2")
		other, arrived := r.join(r.open(weft.Config{}), y)
		r.send(other, 2, 0, 8)
		r.says(y, "receive for tag 2", "a message that matches has come from "+arrived.String())
		lonely := r.open(weft.Config{})
		r.startRecv(lonely, anyTag, 8)
		r.says(lonely, "receive for any tag", "the node has no peer")
	})
}

func TestSnapshotExplainsASendSendDeadlock(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		const deadlock = "both sides are in a large send and neither has posted a receive"
		// A deadline's error asks the peer nothing, and so cannot know of its receives.
		const suspected = "both sides are in a large send; this side has posted no receive for the peer's"
		x, y, a, b := r.nodes(weft.Config{})
		tx := r.startSend(a, 1, 0, large)
		if o := r.says(x, "the peer has no receive posted"); strings.Contains(o.Why, deadlock) {
			r.Fatal("one send is taken for a deadlock: ", o)
		}
		_, err := b.Probe(r.ctx, anyTag)
		r.ok(err)
		r.is(b.Send(r.soon(), 2, weft.Bytes(payload(0, large))), context.DeadlineExceeded, suspected)
		r.startSend(b, 2, 0, large)
		r.says(x, "with tag 1", deadlock, "the peer's has tag 2")
		r.says(y, "with tag 2", deadlock, "the peer's has tag 1")
		r.is(a.Flush(r.soon()), context.DeadlineExceeded, "flush: it is behind this side's send of 3145745 bytes with tag 1: "+suspected)
		r.recv(b, 1, 0, large)
		r.wait(tx)

		x, _, a, b = r.nodes(weft.Config{CloseTimeout: moment})
		r.ok(errors.Join(a.StartSendSync(new(weft.Request), 1, weft.Buffer{}), b.StartSendSync(new(weft.Request), 1, weft.Buffer{})))
		r.says(x, "synchronous send of 0 bytes", "both sides are in a send that waits for its receive")
		r.is(a.Close(), context.DeadlineExceeded, "close: it is behind this side's synchronous send")
	})
}

func TestSnapshotExplainsExhaustedCredits(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, b := r.nodes(weft.Config{MaxUnmatched: 4})
		r.startRecv(b, weft.Match{Tag: 2}, 8)
		for id := range 300 {
			r.startSend(a, 1, id, 8)
		}
		r.says(x, "it has no credit", "Config.MaxUnmatched allows", "the peer waits for tag 2")
		r.says(y, "5 unmatched messages carry tag 1", "so the peer can send no more")
		if s := r.snapshot(x); len(s.Pending) != 256 || s.Unlisted != 300-5-256 || s.Endpoints[0].Queues.Sends != 295 {
			r.Fatalf("%d are listed and %d not, of %+v", len(s.Pending), s.Unlisted, s.Endpoints)
		}

		x, y, a, _ = r.nodes(weft.Config{MaxUnmatchedBytes: 100})
		r.startSend(a, 1, 0, 1000)
		r.says(x, "it has no credit", "Config.MaxUnmatchedBytes")

		r.ok(y.Handle(5, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		for range 2000 {
			r.ok(a.StartSendActive(new(weft.Request), 5, nil, weft.Buffer{}))
		}
		r.says(x, "for id 5", "it has no credit")
		r.is(a.SendActive(r.soon(), 5, nil, weft.Buffer{}), context.DeadlineExceeded, "for id 5: it has no credit: the peer's handler")
		r.says(y, "handler for id 5", "has not returned", "1023 more to take")
		r.ok(y.Handle(5, nil))
		r.says(y, "handler for id 5", "has not returned")

		x, _, a, _ = r.nodes(weft.Config{})
		conn := a.Conn()
		written := async(func() error { _, err := conn.Write(make([]byte, 5<<20)); return err })
		r.says(x, "write of 5242880 bytes to the stream", "the peer has yet to read the last 4 MiB")
		r.ok(conn.SetWriteDeadline(time.Now()))
		err := <-written
		r.is(err, os.ErrDeadlineExceeded, "yet to read")
		if !err.(net.Error).Timeout() { //nolint:errorlint // as net/http asks
			r.Fatal("the error is no timeout")
		}
	})
}

func TestSnapshotExplainsAStoppedPeer(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{})
		ep, child := r.spawnOn(node, testproc.Spec{Role: echoRole})
		r.echoes(ep, 0, 8)
		child.Stop()
		want := "the peer's node has not answered for"
		switch {
		case runtime.GOOS != "linux":
		case r.path == "shm":
			want = "the peer's process is stopped"
		case r.path == "tcp":
			want = "though its host does, so its process is stopped"
		}
		tx, rx := r.startSend(ep, 3, 1, large), r.startRecv(ep, weft.Match{Tag: 3}, large)
		r.startRecv(node, weft.Match{Tag: 4}, 8)
		r.says(node, "send of", want)
		r.says(node, "receive for tag 3", want)
		r.says(node, "receive for tag 4", "; on "+ep.String(), want)
		r.is(ep.Flush(r.soon()), context.DeadlineExceeded, want)

		child.Signal(syscall.SIGCONT)
		r.wait(tx)
		r.got(rx, 1, large)
		r.eventually("the peer is well", func() bool { return r.snapshot(node).Endpoints[0].Trouble == "" })
		child.Signal(syscall.SIGKILL)
		r.says(node, "receive for tag 4", "peer lost")
	})
}

func TestSnapshotExplainsASignalThatNeverComes(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region := x.region(x.owner, x.allocated, 128, allRights)
		three := weft.Condition{Is: weft.GreaterOrEqual, Value: 3}
		_, err := region.WaitUntil(x.soon(), 64, three)
		x.is(err, context.DeadlineExceeded, "the word is 0, and no peer has attached the region")
		waited := async(func() error { _, err := region.WaitUntil(x.ctx, 64, three); return err })

		remote, signal := x.attach(x.a, region.Key()), weft.Signal{Offset: 64, Value: 2, Add: true}
		x.ok(remote.PutSignal(x.ctx, 0, weft.Buffer{}, signal))
		x.says(x.owner, "wait for the word at offset 64 to be >= 3 has waited", "the word is 2, and no peer that has attached")
		_, three.From = x.join(x.open(weft.Config{}), x.owner)
		_, err = region.WaitUntil(x.soon(), 64, three)
		x.is(err, context.DeadlineExceeded, "the peer has not attached the region")
		x.ok(remote.PutSignal(x.ctx, 0, weft.Buffer{}, signal))
		x.ok(<-waited)
	})
}

func TestGPUSnapshotExplainsAParkedStream(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d, s, in := r.duo(weft.Config{}), r.stream(), r.block("device", 100)
		recv := cuda.Recv(d.b, weft.Match{Tag: 7}, in.Buffer, nil)
		r.ok(errors.Join(s.add(in, in, 0, time.Second), s.Enqueue(r.ctx, recv)))
		r.says(d.y, "GPU stream 0x", "its earlier work on the GPU has not finished, which holds back its receive for tag 7")
		r.send(d.a, 8, 0, 100)
		o := r.says(d.y, "GPU stream 0x", "its later work is held behind its receive for tag 7")
		if strings.HasPrefix(o.What, "parked") != (r.sort == "wrapped") {
			r.Fatal(o)
		}
		r.says(d.y, "receive for tag 7 has waited", "1 unmatched message carries tag 8")
		r.send(d.a, 7, 0, 100)
		r.ok(s.Sync(r.ctx))
		if len(r.snapshot(d.y).Pending) != 0 {
			r.Fatal(r.snapshot(d.y))
		}
	})
}

// A node that is idle keeps no time, which must not be counted against its next operation.
func TestAgesRunFromTheStartOfEachOperation(t *testing.T) {
	slow(t)
	r := newRig(t, realPaths()[0])
	_, y, _, b := r.nodes(weft.Config{})
	first := time.Now()
	r.startRecv(b, weft.Match{Tag: 1}, 8)
	time.Sleep(3 * time.Second)
	second := time.Now()
	r.startRecv(b, weft.Match{Tag: 2}, 8)
	time.Sleep(500 * time.Millisecond)
	s := r.snapshot(y)
	if len(s.Pending) != 2 || s.Pending[0].What != "receive for tag 1" {
		t.Fatal(s)
	}
	for i, bounds := range [][2]time.Duration{{3500 * time.Millisecond, time.Since(first)}, {500 * time.Millisecond, time.Since(second)}} {
		if age := s.Pending[i].Age; age < bounds[0] || age > bounds[1]+time.Second {
			t.Errorf("%v, and it should be within %v", s.Pending[i], bounds)
		}
	}
}

func TestSnapshotsLeaveTrafficUnharmed(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, b := r.nodes(weft.Config{MaxUnmatched: 8})
		ctx, stop := context.WithCancel(r.ctx)
		looks := async(func() (err error) {
			for err == nil {
				_, errX := x.Snapshot(ctx)
				_, errY := y.Snapshot(ctx)
				err = errors.Join(errX, errY)
			}
			return err
		})
		sizes := []int{8, eager, 100, eager + 1, 0}
		var sends []*weft.Request
		for id := range 400 {
			sends = append(sends, r.startSend(a, 1, id, sizes[id%len(sizes)]))
		}
		for id := range sends {
			r.recv(b, 1, id, sizes[id%len(sizes)])
		}
		r.wait(sends...)
		r.ok(errors.Join(a.Close(), x.Close()))
		stop()
		r.is(<-looks, context.Canceled)
	})
}

func TestManySnapshotsWaitOnceForASilentPeer(t *testing.T) {
	r := newRig(t, realPaths()[0])
	x, y, _, _ := r.nodes(weft.Config{})
	defer y.Seize()()
	ctx, cancel := context.WithTimeout(r.ctx, 20*time.Second)
	defer cancel()
	var all []<-chan error
	for range 100 { // at half a second each, most would be too late
		all = append(all, async(func() error { _, err := x.Snapshot(ctx); return err }))
	}
	for _, done := range all {
		r.ok(<-done)
	}
}

func TestSnapshotNamesAStuckLock(t *testing.T) {
	r := newRig(t, realPaths()[0])
	node := r.open(weft.Config{})
	release := node.Seize()
	for range 2 {
		ctx, cancel := context.WithTimeout(r.ctx, time.Second)
		_, err := node.Snapshot(ctx)
		cancel()
		r.is(err, context.DeadlineExceeded, "lock has been held")
	}
	release()
	r.snapshot(node)
}

func TestSnapshotNotesWhatElseMayBeWrong(t *testing.T) {
	t.Setenv("WEFT_TRANSPORT", "tcp")
	r := newRig(t, realPaths()[0])
	node := r.open(weft.Config{})
	l := r.listen(node)
	r.dial(r.open(weft.Config{}), l.Addr().String())
	_, err := r.open(weft.Config{Secret: testSecret}).Dial(r.ctx, l.Addr().String())
	r.is(err, weft.ErrCredentials)
	r.eventually("the notes are all there", func() bool {
		text := r.snapshot(node).String()
		return strings.Contains(text, "wait for Accept on "+l.Addr().String()+": 1") && strings.Contains(text, "was refused") &&
			strings.Contains(text, "the nearest is WEFT_TRANSPORTS")
	})
	if refused := node.Stats().Refused; refused["credentials"] != 1 || refused["timeout"] != 0 {
		t.Fatal(refused)
	}
}
