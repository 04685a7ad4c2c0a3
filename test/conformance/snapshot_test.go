package conformance

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestSnapshotExplainsATagMismatch(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{})
		rx := r.StartRecv(b, weft.Match{Tag: 7}, 8)
		r.Says(y, b.String()+": receive for tag 7 has waited", "; no message from the peer is waiting")
		for id := range 3 {
			r.Send(a, 8, id, 8)
		}
		r.Says(y, "receive for tag 7", "; the peer's 3 unmatched messages carry tag 8")
		_, err := b.Recv(r.Soon(), 7, weft.Buffer{})
		r.Is(err, context.DeadlineExceeded, "(receive for tag 7: the peer's 3 unmatched messages carry tag 8)")
		_, err = rx.Wait(r.Soon())
		r.Is(err, context.DeadlineExceeded, "carry tag 8")
		_, err = weft.WaitAny(r.Soon(), &rx.Request)
		r.Is(err, context.DeadlineExceeded, "carry tag 8")
		_, err = y.Probe(r.Soon(), weft.Match{Tag: 0x100, Ignore: 0xff})
		r.Is(err, context.DeadlineExceeded, "probe for tag 0x100 ignoring 0xff: the node's 3 unmatched messages carry tag 8")

		// The sender learns from the peer what that is waiting for.
		tx := r.StartSend(a, 9, 0, rig.Large)
		r.Says(x, "send of 3145745 bytes with tag 9", "waits for its receive", "; the peer waits for tag 7")
		r.Says(y, "the peer's 4 unmatched messages carry tags 8 and 9")

		// Looking has changed nothing.
		r.Send(a, 7, 5, 8)
		r.Got(rx, 5, 8)
		r.Recv(b, 8, 0, 8)
		r.Recv(b, 9, 0, rig.Large)
		r.Wait(tx)
		left := weft.Queues{Unmatched: 2, UnmatchedBytes: 16}
		if s := r.Snapshot(y); len(s.Pending) != 0 || len(s.Endpoints) != 1 || s.Endpoints[0].Queues != left {
			r.Fatal(s)
		}
	})
}

func TestSnapshotExplainsWaitingForEachOtherOrForTheWrongPeer(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{})
		r.StartRecv(a, weft.Match{Tag: 1}, 8)
		r.StartRecv(b, weft.Match{Tag: 2}, 8)
		r.Says(x, "receive for tag 1", "the peer is sending nothing, and itself waits for tag 2")
		other, arrived := r.Join(r.Open(weft.Config{}), y)
		r.Send(other, 2, 0, 8)
		r.Says(y, "receive for tag 2", "a message that matches has come from "+arrived.String())
		lonely := r.Open(weft.Config{})
		r.StartRecv(lonely, rig.AnyTag, 8)
		r.Says(lonely, "receive for any tag", "the node has no peer")
	})
}

func TestSnapshotExplainsASendSendDeadlock(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		const deadlock = "both sides are in a large send and neither has posted a receive"
		// A deadline's error asks the peer nothing, and so cannot know of its receives.
		const suspected = "both sides are in a large send; this side has posted no receive for the peer's"
		x, y, a, b := r.Nodes(weft.Config{})
		tx := r.StartSend(a, 1, 0, rig.Large)
		if o := r.Says(x, "the peer has no receive posted"); strings.Contains(o.Why, deadlock) {
			r.Fatal("one send is taken for a deadlock: ", o)
		}
		_, err := b.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		r.Is(b.Send(r.Soon(), 2, weft.Bytes(rig.Payload(0, rig.Large))), context.DeadlineExceeded, suspected)
		r.StartSend(b, 2, 0, rig.Large)
		r.Says(x, "with tag 1", deadlock, "the peer's has tag 2")
		r.Says(y, "with tag 2", deadlock, "the peer's has tag 1")
		r.Is(a.Flush(r.Soon()), context.DeadlineExceeded,
			"flush: it is behind this side's send of 3145745 bytes with tag 1: "+suspected)
		r.Recv(b, 1, 0, rig.Large)
		r.Wait(tx)

		x, _, a, b = r.Nodes(weft.Config{CloseTimeout: rig.Moment})
		r.OK(a.StartSendSync(new(weft.Request), 1, weft.Buffer{}))
		r.OK(b.StartSendSync(new(weft.Request), 1, weft.Buffer{}))
		r.Says(x, "synchronous send of 0 bytes", "both sides are in a send that waits for its receive")
		r.Is(a.Close(), context.DeadlineExceeded, "close: it is behind this side's synchronous send")
	})
}

func TestSnapshotExplainsExhaustedCredits(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{MaxUnmatched: 4})
		r.StartRecv(b, weft.Match{Tag: 2}, 8)
		for id := range 300 {
			r.StartSend(a, 1, id, 8)
		}
		r.Says(x, "it has no credit", "Config.MaxUnmatched allows", "the peer waits for tag 2")
		r.Says(y, "5 unmatched messages carry tag 1", "so the peer can send no more")
		if s := r.Snapshot(x); len(s.Pending) != 256 || s.Unlisted != 300-5-256 || s.Endpoints[0].Queues.Sends != 295 {
			r.Fatalf("%d are listed and %d not, of %+v", len(s.Pending), s.Unlisted, s.Endpoints)
		}

		x, y, a, _ = r.Nodes(weft.Config{MaxUnmatchedBytes: 100})
		r.StartSend(a, 1, 0, 1000)
		r.Says(x, "it has no credit", "Config.MaxUnmatchedBytes")

		r.OK(y.Handle(5, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		for range 2000 {
			r.OK(a.StartSendActive(new(weft.Request), 5, nil, weft.Buffer{}))
		}
		r.Says(x, "for id 5", "it has no credit")
		r.Is(a.SendActive(r.Soon(), 5, nil, weft.Buffer{}), context.DeadlineExceeded,
			"for id 5: it has no credit: the peer's handler")
		r.Says(y, "handler for id 5", "has not returned", "1023 more to take")
		r.OK(y.Handle(5, nil))
		r.Says(y, "handler for id 5", "has not returned")

		x, _, a, _ = r.Nodes(weft.Config{})
		conn := a.Conn()
		written := rig.Async(func() error { _, err := conn.Write(make([]byte, 5<<20)); return err })
		r.Says(x, "write of 5242880 bytes to the stream", "the peer has yet to read the last 4 MiB")
		r.OK(conn.SetWriteDeadline(time.Now()))
		err := <-written
		r.Is(err, os.ErrDeadlineExceeded, "yet to read")
		if !err.(net.Error).Timeout() { //nolint:errorlint // as net/http asks
			r.Fatal("the error is no timeout")
		}
	})
}

func TestSnapshotExplainsAStoppedPeer(t *testing.T) {
	t.Parallel()
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		ep, child := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
		r.Echoes(ep, 0, 8)
		child.Stop()
		want := "the peer's node has not answered for"
		switch {
		case runtime.GOOS != "linux":
		case r.Path == "shm":
			want = "the peer's process is stopped"
		case r.Path == "tcp":
			want = "though its host does, so its process is stopped"
		}
		tx, rx := r.StartSend(ep, 3, 1, rig.Large), r.StartRecv(ep, weft.Match{Tag: 3}, rig.Large)
		r.StartRecv(node, weft.Match{Tag: 4}, 8)
		r.Says(node, "send of", want)
		r.Says(node, "receive for tag 3", want)
		r.Says(node, "receive for tag 4", "; on "+ep.String(), want)
		r.Is(ep.Flush(r.Soon()), context.DeadlineExceeded, want)

		child.Signal(syscall.SIGCONT)
		r.Wait(tx)
		r.Got(rx, 1, rig.Large)
		r.Eventually("the peer is well", func() bool { return r.Snapshot(node).Endpoints[0].Trouble == "" })
		child.Signal(syscall.SIGKILL)
		r.Says(node, "receive for tag 4", "peer lost")
	})
}

func TestSnapshotExplainsASignalThatNeverComes(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region := x.Region(x.Owner, x.Allocated, 128, rig.AllRights)
		three := weft.Condition{Is: weft.GreaterOrEqual, Value: 3}
		_, err := region.WaitUntil(x.Soon(), 64, three)
		x.Is(err, context.DeadlineExceeded, "the word is 0, and no peer has attached the region")
		waited := rig.Async(func() error { _, err := region.WaitUntil(x.Ctx, 64, three); return err })

		remote, signal := x.Attach(x.A, region.Key()), weft.Signal{Offset: 64, Value: 2, Add: true}
		x.OK(remote.PutSignal(x.Ctx, 0, weft.Buffer{}, signal))
		x.Says(x.Owner, "wait for the word at offset 64 to be >= 3 has waited",
			"the word is 2, and no peer that has attached")
		_, three.From = x.Join(x.Open(weft.Config{}), x.Owner)
		_, err = region.WaitUntil(x.Soon(), 64, three)
		x.Is(err, context.DeadlineExceeded, "the peer has not attached the region")
		x.OK(remote.PutSignal(x.Ctx, 0, weft.Buffer{}, signal))
		x.OK(<-waited)
	})
}

func TestSnapshotsLeaveTrafficUnharmed(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{MaxUnmatched: 8})
		ctx, stop := context.WithCancel(r.Ctx)
		looks := rig.Async(func() (err error) {
			for err == nil {
				_, errX := x.Snapshot(ctx)
				_, errY := y.Snapshot(ctx)
				err = errors.Join(errX, errY)
			}
			return err
		})
		sizes := []int{8, rig.Eager, 100, rig.Eager + 1, 0}
		var sends []*weft.Request
		for id := range 400 {
			sends = append(sends, r.StartSend(a, 1, id, sizes[id%len(sizes)]))
		}
		for id := range sends {
			r.Recv(b, 1, id, sizes[id%len(sizes)])
		}
		r.Wait(sends...)
		r.OK(errors.Join(a.Close(), x.Close()))
		stop()
		r.Is(<-looks, context.Canceled)
	})
}
