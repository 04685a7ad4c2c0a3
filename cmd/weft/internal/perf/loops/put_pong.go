package loops

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// putPong runs the ping-pongs of puts. A message is a body, and then a flag that the other side waits
// for. The flag is the message's own last bytes, or a signal.
type putPong struct {
	oneSided
	signal bool
	body   int // This is the body's length in bytes.
	bodyAt int // The body is placed so that it ends where the flag begins.
	flagAt int
	mask   uint64 // This selects the flag's bytes in its word.
	flag   []byte
	source weft.Buffer // The body is put from here.

	sent, seen uint64 // These are the last flag sent, and the last one expected.
	changed    weft.Condition
}

func openPutPong(ctx context.Context, w *worker) (loop, error) {
	p := &putPong{oneSided: oneSided{w}, signal: w.Spec.Family == perf.Signal, body: w.Size}
	flag := 1 // Only 1, 4 and 8 bytes are sure to land in one piece.
	if p.signal || w.Size >= 8 {
		flag = 8
	} else if w.Size >= 4 {
		flag = 4
	}
	p.flag = make([]byte, flag, 8)
	if !p.signal {
		p.body -= flag
	}
	p.flagAt = (p.body + 7) &^ 7
	p.bodyAt, p.mask = p.flagAt-p.body, math.MaxUint64>>(64-8*len(p.flag))
	p.source, p.changed = p.bufs[0].slice(0, p.body), weft.Condition{Is: weft.NotEqual, From: p.ep}
	return p, p.shareRegion(ctx, p.flagAt+8)
}

func (p *putPong) send(ctx context.Context) error {
	p.sent += perMessage
	if p.Verify {
		if err := p.fillRange(p.bufs[0], 0, p.body); err != nil {
			return err
		}
	}
	if p.signal {
		return p.remote.PutSignal(ctx, p.bodyAt, p.source, weft.Signal{Offset: p.flagAt, Value: p.sent})
	}
	if p.body > 0 {
		if err := p.remote.Put(ctx, p.bodyAt, p.source); err != nil {
			return err
		}
		if err := p.ep.Fence(ctx); err != nil {
			return err
		}
	}
	binary.LittleEndian.PutUint64(p.flag[:8], p.sent)
	return p.remote.Put(ctx, p.flagAt, weft.Bytes(p.flag))
}

func (p *putPong) await(ctx context.Context) (err error) {
	p.changed.Value, err = p.region.WaitUntil(ctx, p.flagAt, p.changed)
	if err != nil || !p.Verify {
		return err
	}
	p.seen += perMessage
	if p.changed.Value != p.seen&p.mask {
		return fmt.Errorf("verification failed: a flag is %#x, not %#x", p.changed.Value, p.seen&p.mask)
	}
	// The end of the body is checked first: it is the likeliest to be late, and could land while the
	// rest is read.
	if !p.target.onDevice() {
		if err := p.in.checkEnd(p.target.host[p.bodyAt:p.flagAt]); err != nil {
			return err
		}
	}
	return p.checkRange(p.body, p.target, p.bodyAt, p.flagAt)
}

func (p *putPong) round(ctx context.Context, m *meter) error {
	for ; m.more(); m.iterations++ {
		if err := p.send(ctx); err != nil {
			return err
		}
		m.lap()
		if err := p.await(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *putPong) serve(ctx context.Context) error {
	for {
		if err := p.await(ctx); err != nil {
			return err
		}
		if err := p.send(ctx); err != nil {
			return err
		}
	}
}
