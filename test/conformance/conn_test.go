package conformance

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestConnIsANetConn(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		nettest.TestConn(r.T, func() (c1, c2 net.Conn, stop func(), err error) {
			a, b := r.Pair()
			return a.Conn(), b.Conn(), func() { _, _ = a.Conn().Close(), b.Conn().Close() }, nil
		})
	})
}

// streams writes a message to one side, and requires it from the other.
func streams(r *rig.Rig, from, to net.Conn, id, size int) {
	r.Helper()
	written := rig.Async(func() error { _, err := from.Write(rig.Payload(id, size)); return err })
	got := make([]byte, size)
	_, err := io.ReadFull(to, got)
	r.OK(errors.Join(err, <-written))
	r.Same("the stream", got, rig.Payload(id, size))
}

func TestBytesKeepTheirOrderHoweverTheyAreCut(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		want := rig.Payload(1, 5*rig.Large)
		piece := func() int { return 1 + rand.IntN(1<<rand.IntN(22)) }
		written := rig.Async(func() error {
			for rest := want; len(rest) > 0; {
				n, err := a.Conn().Write(rest[:min(len(rest), piece())])
				rest = rest[n:]
				if err != nil {
					return err
				}
			}
			return a.Conn().Close()
		})
		got := make([]byte, len(want)+1)
		for at := 0; ; {
			// Deadlines that pass in mid-read lose nothing.
			r.OK(b.Conn().SetReadDeadline(time.Now().Add(rand.N(300 * time.Microsecond))))
			n, err := b.Conn().Read(got[at:min(len(got), at+piece())])
			at += n
			if err == io.EOF { //nolint:errorlint // it must be bare
				r.Same("the stream", got[:at], want)
				break
			} else if err != nil {
				r.Is(err, os.ErrDeadlineExceeded)
				r.OK(r.Ctx.Err())
			}
		}
		r.OK(<-written)
	})
}

// Guarantees 2 and 7.
func TestSlowReaderStopsItsWriterAtAKnownByte(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		const window = 4 << 20
		want, buf := rig.Payload(1, 3*window), rig.Payload(1, 3*window)
		sent := 0
		for n := 1; n > 0 || sent < window; sent += n {
			r.OK(errors.Join(r.Ctx.Err(), a.Conn().SetWriteDeadline(time.Now().Add(rig.Moment))))
			var err error
			n, err = a.Conn().Write(buf[sent:])
			r.Is(err, os.ErrDeadlineExceeded)
			clear(buf[sent : sent+n])
		}
		if sent != window {
			r.Fatalf("%d bytes were written with none read", sent)
		}
		r.Talks(a, b)
		r.OK(a.Conn().SetWriteDeadline(time.Time{}))
		rest := rig.Async(func() error {
			_, err := a.Conn().Write(buf[sent:])
			return errors.Join(err, a.Conn().CloseWrite())
		})
		got, err := io.ReadAll(b.Conn())
		r.OK(errors.Join(err, <-rest))
		r.Same("the stream", got, want)
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		streams(r, a.Conn(), b.Conn(), 1, 100)
		ended := rig.Async(func() error { _, err := b.Conn().Read(make([]byte, 1)); return err })
		r.OK(errors.Join(a.Conn().CloseWrite(), a.Conn().CloseWrite()))
		r.Is(<-ended, io.EOF)
		_, err := a.Conn().Write([]byte{1})
		r.Is(err, nil, "closed the stream for writing")
		streams(r, b.Conn(), a.Conn(), 2, 2*rig.Large)
		r.Talks(a, b)
		r.OK(a.Close())
	})
}

func TestConnErrorsAreThoseOfASocket(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		blocked := rig.Async(func() error { _, err := a.Conn().Write(make([]byte, rig.Huge)); return err })
		reading := rig.Async(func() error { _, err := a.Conn().Read(make([]byte, 1)); return err })
		_, err := b.Conn().Read(make([]byte, 1))
		r.OK(errors.Join(err, a.Conn().Close()))
		r.Is(<-blocked, net.ErrClosed)
		r.Is(<-reading, net.ErrClosed)
		r.Is(a.Conn().Close(), net.ErrClosed)
		r.Is(a.Conn().SetDeadline(time.Now()), net.ErrClosed)
		// Close need not wait for the peer, whose writes succeed until it hears.
		r.Eventually("a write fails", func() bool { _, err = b.Conn().Write([]byte{1}); return err != nil })
		r.Is(err, syscall.EPIPE)
		if errors.Is(err, io.EOF) {
			r.Fatal("a failed write looks like the end of a stream")
		}

		a, b = r.Pair()
		streams(r, a.Conn(), b.Conn(), 1, 100)
		a.Abort()
		_, err = b.Conn().Read(make([]byte, 1))
		if _, isOp := errors.AsType[*net.OpError](err); !isOp || !errors.Is(err, weft.ErrPeerLost) {
			r.Fatalf("a read from a lost peer gave %v", err)
		}
	})
}

func TestNetListenerAndDialer(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		l := r.Listen(r.Open(weft.Config{})).Net()
		dialled, err := node.DialContext(r.Ctx, "tcp", l.Addr().String())
		r.OK(err)
		accepted, err := l.Accept()
		r.OK(err)
		p := dialled.(*weft.Conn).Endpoint().Path()
		if p.Transport != r.Path || dialled.LocalAddr().String() != accepted.RemoteAddr().String() {
			r.Fatalf("the path is %v, from %v or %v", p, dialled.LocalAddr(), accepted.RemoteAddr())
		}
		waiting := rig.Async(func() error { _, err := l.Accept(); return err })
		r.OK(l.Close())
		r.Is(<-waiting, net.ErrClosed)
		streams(r, dialled, accepted, 1, rig.Large)
		if conn, err := node.DialContext(r.Ctx, "udp", l.Addr().String()); conn != nil || err == nil {
			r.Fatalf("dialling udp gave %v, %v", conn, err)
		}
	})
}

// Guarantee 5: the end of the stream follows the send, so an exit would lose it.
func TestStreamsCloseWaitsForASendAhead(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{CloseTimeout: time.Hour})
		send := r.StartSend(a, 1, 0, 100_000)
		_, err := a.Conn().Write([]byte("x"))
		r.OK(err)
		closed := rig.Async(a.Conn().Close)
		select {
		case err := <-closed:
			r.Fatalf("Close gave %v before the stream could end", err)
		case <-time.After(5 * rig.Moment):
		}
		r.Recv(b, 1, 0, 100_000)
		r.Wait(send)
		r.OK(<-closed)
		got, err := io.ReadAll(b.Conn())
		r.OK(err)
		r.Same("the stream", got, []byte("x"))
	})
}

// Guarantee 5.
func TestEndpointsCloseWaitsForTheCloseThatItsStreamBegan(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{CloseTimeout: time.Hour})
		send := r.StartSend(a, 1, 0, 100_000)
		r.OK(a.Conn().Close())
		closed := rig.Async(a.Close)
		select {
		case err := <-closed:
			r.Fatalf("Close gave %v while a send was waiting", err)
		case <-time.After(rig.Moment):
		}
		r.Recv(b, 1, 0, 100_000)
		r.Wait(send)
		r.Is(<-closed, net.ErrClosed)
	})
}
