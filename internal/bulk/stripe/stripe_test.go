package stripe

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// noDriver is the Driver of a Mover that the test polls by itself.
type noDriver struct{}

func (noDriver) Poke()           {}
func (noDriver) NoteWorkers(int) {}

// receiving returns a Mover whose set has no goroutines, and a receive into buf with the serial 1.
func receiving(stripes int, buf []byte) *Mover {
	m := New(context.Background(), Plan{Stripes: stripes}, noDriver{})
	m.set = newSet(m, nil)
	for _, s := range m.set.stripes {
		s.setLink(nil)
	}
	must(m.Start(&transport.MoverOp{Opcode: transport.OpRecv, Local: mem.Bytes(buf), Len: len(buf)}))
	return m
}

// connected returns the two ends of a connection, which is closed when the test ends.
func connected(t *testing.T) [2]*net.TCPConn {
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	defer l.Close()
	near := must(new(net.Dialer).DialContext(t.Context(), "tcp", l.Addr().String()))
	t.Cleanup(func() { near.Close() })
	far := must(l.Accept())
	t.Cleanup(func() { far.Close() })
	return [2]*net.TCPConn{near.(*net.TCPConn), far.(*net.TCPConn)}
}

func encryptedLinks(t *testing.T, conns [2]*net.TCPConn) (links [2]transport.Link) {
	for i, conn := range conns {
		secrets := [2][]byte{[]byte("one direction"), []byte("the other")}
		links[i] = must(tcp.Borrow(transport.Setup{
			Conn: conn, PeerTimeout: time.Minute, RemotePeerTimeout: time.Minute,
			Encrypt: must(auth.NewCiphers(secrets[i], secrets[1-i], auth.RecordsPerKey)),
		}))
		t.Cleanup(links[i].Close)
	}
	return links
}

func TestThresholdFollowsTheRoundTrip(t *testing.T) {
	for _, c := range []struct {
		rtt       time.Duration
		plain     bool
		want, put int
	}{
		{5 * time.Microsecond, true, 8 << 20, 8 << 20}, {5 * time.Microsecond, false, 1 << 20, 1 << 20},
		{100 * time.Microsecond, true, 1 << 20, 1 << 20}, {4 * time.Millisecond, true, 4e6, 16e6},
		{time.Second, false, 8 << 20, 32 << 20}, {0, true, 1 << 20, 1 << 20},
	} {
		got := threshold(c.rtt, c.plain)
		if put := putThreshold(c.rtt, got); got != c.want || put != c.put {
			t.Errorf("%+v: got %d and %d", c, got, put)
		}
	}
}

// The reader is woken only for bytes in the socket, so it would never see these.
func TestWriterLeavesNoFrameInTheLinkWhenItSleeps(t *testing.T) {
	links, want := encryptedLinks(t, connected(t)), bytes.Repeat([]byte{7}, 40<<10)
	got := make([]byte, len(want))
	m := receiving(1, got)
	s := m.set.stripes[0]
	s.setLink(links[0])
	links[1].Post(wire.Header{Kind: wire.Data, A: 1}, want)
	for m.Arrived() == 0 {
		s.take(s.pollForWriter)
	}
	if m.HasCompletions() {
		t.Fatal("one poll took the whole frame, so nothing is tested")
	}
	for !links[1].Push().Drained || sys.Readable(links[0].Fd()) {
		s.take(s.pollForWriter)
	}
	if s.repeat(s.send) != idle || !m.HasCompletions() || !bytes.Equal(got, want) {
		t.Fatalf("the writer sleeps with %d of %d bytes received", m.Arrived(), len(want))
	}
}

// FuzzSink gives the stripes of a receive any frames. Each stripe may write only its own part, and the
// receive may succeed only when every byte has been written once.
func FuzzSink(f *testing.F) {
	const stripes, each, guard = 2, partAlignment, 64
	frame := func(stripe, kind, serial byte, offset, size uint16) []byte {
		return binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16([]byte{stripe, kind, serial}, offset), size)
	}
	data, withdraw := byte(wire.Data), byte(wire.Withdraw)
	f.Add(append(frame(0, data, 1, 0, each), frame(1, data, 1, each, each)...))
	f.Add(append(frame(0, data, 1, 0, each), frame(0, data, 1, each, each)...))
	f.Add(append(frame(1, data, 1, each, each+1), frame(0, withdraw, 1, 0, 0)...))
	f.Add(append(frame(1, withdraw, 1, 0, 0), frame(0, data, 1, 0, each)...))
	f.Fuzz(func(t *testing.T, frames []byte) {
		memory := make([]byte, guard+stripes*each+guard)
		buf := memory[guard:][:stripes*each]
		m := receiving(stripes, buf)
		for ; len(frames) >= 7; frames = frames[7:] {
			index := frames[0] % stripes
			h := wire.Header{Kind: wire.Kind(frames[1]), A: uint64(frames[2]), B: uint64(binary.LittleEndian.Uint16(frames[3:]))}
			payload := bytes.Repeat([]byte{1 + index}, int(binary.LittleEndian.Uint16(frames[5:])))
			if !m.set.stripes[index].sink.Frame(h, payload) {
				break
			}
		}
		written := len(memory) - bytes.Count(memory, []byte{0})
		own := bytes.Count(buf[:each], []byte{1}) + bytes.Count(buf[each:], []byte{2})
		c, completed := m.NextCompletion()
		if written != own || m.Arrived() != uint64(own) || (completed && c.Err == nil) != (own == len(buf)) {
			t.Fatalf("%d bytes came, %d were written, and %d are in their parts; completed: %t, %v",
				m.Arrived(), written, own, completed, c.Err)
		}
	})
}
