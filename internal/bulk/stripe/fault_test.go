package stripe

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// badBuffer returns size bytes, of which only the first good can be read or written.
func badBuffer(t *testing.T, size, good int) []byte {
	const half = 64 << 10 // This is a multiple of every page size.
	memory := must(unix.Mmap(-1, 0, 2*half, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON))
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[:half], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return memory[half-good:][:size]
}

// The kernel reports a bad address as an error, but an encrypted stripe touches the buffer itself. A frame's
// first record is copied on another path than the rest, so the fault is put in each.
func TestFaultInABufferEndsTheSetAndNotTheProcess(t *testing.T) {
	const size = 40 << 10
	for name, opcode := range map[string]transport.Opcode{"source": transport.OpSend, "destination": transport.OpRecv} {
		for _, good := range []int{0, size / 2} {
			t.Run(fmt.Sprintf("%s after %d bytes", name, good), func(t *testing.T) {
				requireFaultEndsSet(t, opcode, badBuffer(t, size, good))
			})
		}
	}
}

// requireFaultEndsSet runs the writer or the reader of an encrypted stripe on a transfer of buf. It leaves
// debug.SetPanicOnFault to the stripe.
func requireFaultEndsSet(t *testing.T, opcode transport.Opcode, buf []byte) {
	conns := connected(t)
	links := encryptedLinks(t, conns)
	m := New(t.Context(), Plan{Stripes: 1}, noDriver{})
	set := newSet(m, nil)
	m.set = set
	s := set.stripes[0]
	s.setLink(links[0])
	op := &transport.MoverOp{Opcode: opcode, Local: mem.Bytes(buf), Len: len(buf)}
	must(m.Start(op))

	giveUp := time.AfterFunc(testproc.Patience, func() {
		set.fail(errors.New("the test gave up waiting"))
		auth.Interrupt(conns[0])
	})
	defer giveUp.Stop()
	raw := must(conns[0].SyscallConn())
	if opcode == transport.OpSend {
		s.write(raw)
	} else {
		links[1].Post(wire.Header{Kind: wire.Data, A: uint64(op.Epoch)}, make([]byte, len(buf)))
		s.read(raw)
	}
	if m.set != nil {
		t.Fatal("the set is still open")
	}

	// A failed transfer is what makes frames take over, and a set that has ended only has those left to report.
	set.run()
	c, _ := m.NextCompletion()
	if c.Err == nil || !strings.Contains(c.Err.Error(), "a buffer has a bad address") {
		t.Errorf("the transfer ended with %v", c.Err)
	}
	if told := m.TakeControl(); !strings.Contains(string(told), "a buffer has a bad address") {
		t.Errorf("the peer is told %q", told)
	}
}
