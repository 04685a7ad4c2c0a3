package gpu_test

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/bulk/ipc"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// cloggedConn is a connection that takes no frame while full is set.
type cloggedConn struct {
	transport.GPUConn
	full   bool
	mapper cloggedMapper
}

func (c *cloggedConn) Post(wire.Header, []byte) bool { return !c.full }
func (c *cloggedConn) Mapper() transport.Mapper      { return &c.mapper }
func (*cloggedConn) MaxPayload() int                 { return 4096 }
func (*cloggedConn) QueueControl(wire.Header)        {}
func (*cloggedConn) ControlQueued() bool             { return false }

// cloggedMapper takes only its first file, which is the exporter's page.
type cloggedMapper struct {
	transport.Mapper
	offers int
}

func (m *cloggedMapper) Offer(int) error {
	m.offers++
	if m.offers > 1 {
		return errors.New("the socket is full")
	}
	return nil
}

func TestGPUSegmentThatCannotBePassedIsNotKept(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the simulated driver tells its references")
	}
	onParkedStreams(t, func(r *rig.Streams) {
		d, s, in, out := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 8), r.Block("segments", 100)
		conn := new(cloggedConn)
		exporter := ipc.NewExporter(conn)
		defer exporter.Close()
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)))
		for _, conn.full = range []bool{true, false} {
			for range 3 {
				_, n, err := exporter.Describe(mem.Buffer(out.Buffer), new(mem.Cursor), 0, out.Len())
				if n != 0 || errors.Is(err, mem.ErrNeedsBounce) == conn.full {
					r.Errorf("with full %v, Describe gave %d bytes and %v", conn.full, n, err)
				}
			}
			if got := r.Foreign.Simulated("references", uintptr(out.Pointer())); got != 1 {
				r.Errorf("with full %v, the segment has %d references, want only its mapping", conn.full, got)
			}
		}
		r.Send(d.A, 1, 0, 8)
		r.OK(s.Sync(r.Ctx))
	})
}
