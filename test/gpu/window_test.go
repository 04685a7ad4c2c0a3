package gpu

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

func TestGPUTransfersThatOutrunAWindowArriveWhole(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const most = 4*wire.WindowSize + 100<<10
		d := r.Duo(weft.Config{})
		for i, kinds := range [][2]string{{"plain", "device"}, {"device", "plain"}, {"managed", "device"}} {
			out, in, back := r.Block(kinds[0], most), r.Block(kinds[1], most), r.Block(kinds[0], most)
			_, remote := r.Expose(d.Y, in.Buffer, d.A)
			// The first has a last slot that is too short for a copy engine.
			for j, size := range []int{3*wire.WindowSize + 1, most} {
				want := rig.Payload(4*i+j, size)
				r.Carry(d, out.Set(want), in.Buffer)
				in.Holds(want, "a message from "+kinds[0])

				want = rig.Payload(4*i+j+2, size)
				r.OK(errors.Join(remote.Put(r.Ctx, 0, out.Set(want)), remote.Flush(r.Ctx)))
				in.Holds(want, "a put from "+kinds[0])
				r.OK(remote.Get(r.Ctx, 0, back.Slice(0, size)))
				back.Holds(want, "a get into "+kinds[0])
			}
		}

		want, in := rig.Payload(99, most), r.Block("device", most-wire.SlotSize-1)
		var send weft.Request
		r.OK(d.A.StartSend(&send, 1, weft.Vector(want[:5], want[5:most-700], want[most-700:])))
		_, err := d.B.Recv(r.Ctx, 1, in.Buffer)
		r.Is(err, weft.ErrTruncated)
		r.Wait(&send)
		in.Holds(want[:in.Len()], "the start of a vector")
	})
}
