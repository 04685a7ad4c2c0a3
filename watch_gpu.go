package weft

import (
	"cmp"
	"context"
	"net"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// watchOnGPU is WaitUntil for a region on a GPU. It reads the word at the start, after each write that may have
// changed it, and once more before it fails. The endpoint may be nil.
func (r *Region) watchOnGPU(ctx context.Context, c proto.Condition, from *Endpoint) (uint64, error) {
	conn, _ := connAndMember(from)
	if !r.words.enter() {
		return 0, failure(proto.Watch, conn, net.ErrClosed)
	}
	defer r.words.leave()
	reader := wordReader{words: r.words, condition: c}
	for {
		word, holds, err := r.readOrAwaitWrite(ctx, &reader, from)
		if !holds && cmp.Or(err, ctx.Err()) != nil {
			word, holds, _ = reader.read(ctx) // The first error is the one to report.
			err = cmp.Or(err, errs.Context(ctx))
		}
		if holds {
			return word, nil
		}
		if err != nil {
			return 0, failure(proto.Watch, conn, err)
		}
	}
}

// readOrAwaitWrite returns the word if the condition holds, and otherwise waits until the word may have changed.
func (r *Region) readOrAwaitWrite(
	ctx context.Context, reader *wordReader, from *Endpoint,
) (word uint64, holds bool, err error) {
	n := r.node
	conn, home := connAndMember(from)
	op := getNodeOp()
	defer putNodeOp(op)
	err = n.engine.Watch(op, &r.region, reader.condition, conn)
	if err != nil {
		return 0, false, err
	}
	defer n.engine.EndWatch(op)
	// The watch is armed before the word is read, so no write can fall between the two.
	n.engine.ArmWatch(op)
	word, holds, err = reader.read(ctx)
	if holds || err != nil {
		return word, holds, err
	}
	w := n.driver.NewWaiter()
	defer w.Free()
	w.Spin(ctx, home, op, func() bool { return !op.Running() })
	if cause := w.SleepOn(ctx, op); cause != nil {
		n.cancel(op, cause)
	}
	return 0, false, op.Err
}
