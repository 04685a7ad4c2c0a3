package perf

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/weftcomm/weft"
)

// pong runs the ping-pongs of puts. A message is a body, and then a flag that
// the other side waits for: the message's own last bytes, or a signal.
type pong struct {
	oneSided
	signal bool
	body   int // bytes
	bodyAt int // it ends where the flag begins
	flagAt int
	mask   uint64 // the flag's bytes
	flag   []byte
	source weft.Buffer // of the body

	sent, seen uint64 // the flags so far
	changed    weft.Condition
}

func openFlagPong(ctx context.Context, l *lane) (loop, error) {
	flag := 1 // only these sizes are sure to land in one piece
	if l.Size >= 8 {
		flag = 8
	} else if l.Size >= 4 {
		flag = 4
	}
	return openPong(ctx, &pong{oneSided: oneSided{l}, body: l.Size - flag, flag: make([]byte, flag, 8)})
}

func openSignalPong(ctx context.Context, l *lane) (loop, error) {
	return openPong(ctx, &pong{oneSided: oneSided{l}, signal: true, body: l.Size, flag: make([]byte, 8)})
}

func openPong(ctx context.Context, p *pong) (loop, error) {
	p.flagAt = (p.body + 7) &^ 7
	p.bodyAt, p.mask = p.flagAt-p.body, math.MaxUint64>>(64-8*len(p.flag))
	p.source, p.changed = p.bufs[0].slice(0, p.body), weft.Condition{Is: weft.NotEqual, From: p.ep}
	return p, p.share(ctx, p.flagAt+8)
}

func (p *pong) send(ctx context.Context) error {
	p.sent += perMessage
	if p.Verify {
		if err := p.fillRange(p.bufs[0], 0, p.body); err != nil {
			return err
		}
	}
	if p.signal {
		return p.remote.PutSignal(ctx, p.bodyAt, p.source, weft.Signal{In: p.remoteWords, Offset: p.flagAt, Value: p.sent})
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

func (p *pong) await(ctx context.Context) (err error) {
	p.changed.Value, err = p.words.WaitUntil(ctx, p.flagAt, p.changed)
	if err != nil || !p.Verify {
		return err
	}
	p.seen += perMessage
	if p.changed.Value != p.seen&p.mask {
		return fmt.Errorf("verification failed: a flag is %#x, not %#x", p.changed.Value, p.seen&p.mask)
	}
	// The end is the likeliest to be late, and could land while the rest is read.
	if !p.target.onDevice() {
		if err := p.in.checkEnd(p.target.host[p.bodyAt:p.flagAt]); err != nil {
			return err
		}
	}
	return p.checkRange(p.body, p.target, p.bodyAt, p.flagAt)
}

func (p *pong) round(ctx context.Context, m *meter) error {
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

func (p *pong) serve(ctx context.Context) error {
	for {
		if err := p.await(ctx); err != nil {
			return err
		}
		if err := p.send(ctx); err != nil {
			return err
		}
	}
}
