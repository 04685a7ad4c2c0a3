package weft_test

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
)

func TestConnIsANetConn(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		nettest.TestConn(r.T, func() (c1, c2 net.Conn, stop func(), err error) {
			a, b := r.pair()
			return a.Conn(), b.Conn(), func() { _, _ = a.Conn().Close(), b.Conn().Close() }, nil
		})
	})
}

// streams writes a message to one side, and requires it from the other.
func (r *rig) streams(from, to net.Conn, id, size int) {
	r.Helper()
	written := async(func() error { _, err := from.Write(payload(id, size)); return err })
	got := make([]byte, size)
	_, err := io.ReadFull(to, got)
	r.ok(errors.Join(err, <-written))
	r.same("the stream", got, payload(id, size))
}

func TestBytesKeepTheirOrderHoweverTheyAreCut(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		want := payload(1, 5*large)
		piece := func() int { return 1 + rand.IntN(1<<rand.IntN(22)) }
		written := async(func() error {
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
			r.ok(b.Conn().SetReadDeadline(time.Now().Add(rand.N(300 * time.Microsecond))))
			n, err := b.Conn().Read(got[at:min(len(got), at+piece())])
			at += n
			if err == io.EOF { //nolint:errorlint // it must be bare
				r.same("the stream", got[:at], want)
				break
			} else if err != nil {
				r.is(err, os.ErrDeadlineExceeded)
				r.ok(r.ctx.Err())
			}
		}
		r.ok(<-written)
	})
}

// Guarantees 2 and 7.
func TestSlowReaderStopsItsWriterAtAKnownByte(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		const window = 4 << 20
		want, buf := payload(1, 3*window), payload(1, 3*window)
		sent := 0
		for n := 1; n > 0 || sent < window; sent += n {
			r.ok(errors.Join(r.ctx.Err(), a.Conn().SetWriteDeadline(time.Now().Add(moment))))
			var err error
			n, err = a.Conn().Write(buf[sent:])
			r.is(err, os.ErrDeadlineExceeded)
			clear(buf[sent : sent+n])
		}
		if sent != window {
			r.Fatalf("%d bytes were written with none read", sent)
		}
		r.talks(a, b)
		r.ok(a.Conn().SetWriteDeadline(time.Time{}))
		rest := async(func() error { _, err := a.Conn().Write(buf[sent:]); return errors.Join(err, a.Conn().CloseWrite()) })
		got, err := io.ReadAll(b.Conn())
		r.ok(errors.Join(err, <-rest))
		r.same("the stream", got, want)
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		r.streams(a.Conn(), b.Conn(), 1, 100)
		ended := async(func() error { _, err := b.Conn().Read(make([]byte, 1)); return err })
		r.ok(errors.Join(a.Conn().CloseWrite(), a.Conn().CloseWrite()))
		r.is(<-ended, io.EOF)
		_, err := a.Conn().Write([]byte{1})
		r.is(err, nil, "closed the stream for writing")
		r.streams(b.Conn(), a.Conn(), 2, 2*large)
		r.talks(a, b)
		r.ok(a.Close())
	})
}

func TestConnErrorsAreThoseOfASocket(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		blocked := async(func() error { _, err := a.Conn().Write(make([]byte, huge)); return err })
		reading := async(func() error { _, err := a.Conn().Read(make([]byte, 1)); return err })
		_, err := b.Conn().Read(make([]byte, 1))
		r.ok(errors.Join(err, a.Conn().Close()))
		r.is(<-blocked, net.ErrClosed)
		r.is(<-reading, net.ErrClosed)
		r.is(a.Conn().Close(), net.ErrClosed)
		r.is(a.Conn().SetDeadline(time.Now()), net.ErrClosed)
		// Close need not wait for the peer, whose writes succeed until it hears.
		r.eventually("a write fails", func() bool { _, err = b.Conn().Write([]byte{1}); return err != nil })
		r.is(err, syscall.EPIPE)
		if errors.Is(err, io.EOF) {
			r.Fatal("a failed write looks like the end of a stream")
		}

		a, b = r.pair()
		r.streams(a.Conn(), b.Conn(), 1, 100)
		a.Abort()
		_, err = b.Conn().Read(make([]byte, 1))
		if _, isOp := errors.AsType[*net.OpError](err); !isOp || !errors.Is(err, weft.ErrPeerLost) {
			r.Fatalf("a read from a lost peer gave %v", err)
		}
	})
}

func TestNetListenerAndDialer(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{})
		l := r.listen(r.open(weft.Config{})).Net()
		dialled, err := node.DialContext(r.ctx, "tcp", l.Addr().String())
		r.ok(err)
		accepted, err := l.Accept()
		r.ok(err)
		if p := dialled.(*weft.Conn).Endpoint().Path(); p.Transport != r.path || dialled.LocalAddr().String() != accepted.RemoteAddr().String() {
			r.Fatalf("the path is %v, from %v or %v", p, dialled.LocalAddr(), accepted.RemoteAddr())
		}
		waiting := async(func() error { _, err := l.Accept(); return err })
		r.ok(l.Close())
		r.is(<-waiting, net.ErrClosed)
		r.streams(dialled, accepted, 1, large)
		if conn, err := node.DialContext(r.ctx, "udp", l.Addr().String()); conn != nil || err == nil {
			r.Fatalf("dialling udp gave %v, %v", conn, err)
		}
	})
}

// Guarantee 5: the end of the stream follows the send, so an exit would lose it.
func TestStreamsCloseWaitsForASendAhead(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{CloseTimeout: time.Hour})
		send := r.startSend(a, 1, 0, 100_000)
		_, err := a.Conn().Write([]byte("x"))
		r.ok(err)
		closed := async(a.Conn().Close)
		select {
		case err := <-closed:
			r.Fatalf("Close gave %v before the stream could end", err)
		case <-time.After(5 * moment):
		}
		r.recv(b, 1, 0, 100_000)
		r.wait(send)
		r.ok(<-closed)
		got, err := io.ReadAll(b.Conn())
		r.ok(err)
		r.same("the stream", got, []byte("x"))
	})
}

// Guarantee 5.
func TestEndpointsCloseWaitsForTheCloseThatItsStreamBegan(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{CloseTimeout: time.Hour})
		send := r.startSend(a, 1, 0, 100_000)
		r.ok(a.Conn().Close())
		closed := async(a.Close)
		select {
		case err := <-closed:
			r.Fatalf("Close gave %v while a send was waiting", err)
		case <-time.After(moment):
		}
		r.recv(b, 1, 0, 100_000)
		r.wait(send)
		r.is(<-closed, net.ErrClosed)
	})
}
