package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/progress"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// Comparison is how a word is held against a value. Both count as unsigned.
type Comparison uint8

// The comparisons.
const (
	Less Comparison = 1 << iota
	Equal
	Greater

	LessOrEqual    = Less | Equal
	NotEqual       = Less | Greater
	GreaterOrEqual = Greater | Equal
)

// Condition says that a word Is in that relation to Value.
type Condition struct {
	Is    Comparison
	Value uint64
	Size  int // 4 or 8 bytes, and the word is aligned to that; 0 means 8

	// From, if set, is the endpoint whose peer is to write the word. The wait
	// then fails when that endpoint ends, as a receive would.
	From *Endpoint
}

// WaitUntil waits until the word at offset meets the condition, and returns
// the word. It spins briefly and then sleeps. What wakes it is a put or an
// atomic operation of a peer's, or Region.Atomic; a plain store does not, nor
// does a kernel's.
//
// It may miss a value that is overwritten at once, so prefer a counter and
// GreaterOrEqual. Only a put of just that word is sure to arrive in one piece.
func (r *Region) WaitUntil(ctx context.Context, offset int, c Condition) (uint64, error) {
	if sys.Race {
		defer sys.RaceSync()
	}
	n, size := r.node, wordSize(c.Size)
	var from *proto.Conn
	if c.From != nil {
		from = c.From.conn
	}
	if err := r.checkCondition(offset, size, c); err != nil {
		return 0, failure(proto.Watch, from, err)
	}
	w := proto.Condition{Offset: offset, Size: size, Is: proto.Comparison(c.Is), Value: c.Value}
	if r.region.CUDA.OnDevice() {
		return r.watchOnGPU(ctx, w, c.From)
	}
	if r.waits.Add(1)%pollEvery == 0 {
		n.driver.Poll()
	}
	// A bad word must fault here, before other goroutines can check it for this wait.
	word, holds := r.region.PollWord(w, !n.driver.Crowded())
	if !holds {
		return r.watch(ctx, w, c.From)
	}
	if c.From != nil {
		c.From.lastWord.Prefetch()
	}
	return word, nil
}

// One WaitUntil in pollEvery polls the node's links, even though the word is what it wants.
const pollEvery = 128

// watch is the slow path of WaitUntil. The endpoint may be nil.
func (r *Region) watch(ctx context.Context, c proto.Condition, from *Endpoint) (uint64, error) {
	n := r.node
	conn, home := connAndMember(from)
	op := getNodeOp()
	defer putNodeOp(op)
	if err := n.engine.Watch(op, &r.region, c, conn); err != nil {
		return 0, failure(proto.Watch, conn, err)
	}
	defer n.cancelIfRunning(op)

	w := n.driver.NewWaiter()
	defer w.Free()
	w.Spin(ctx, home, op, func() bool {
		if _, holds := r.region.PollWord(c, false); holds {
			n.engine.CheckWatch(op)
		}
		return !op.Running()
	})
	if op.Running() && ctx.Err() == nil {
		n.engine.ArmWatch(op)
	}
	if cause := w.SleepOn(ctx, op); cause != nil {
		n.cancel(op, cause)
	}
	if op.Err != nil {
		return 0, failure(proto.Watch, conn, op.Err)
	}
	return op.Value, nil
}

// connAndMember returns two parts of an endpoint, or nil for both if there is none.
func connAndMember(ep *Endpoint) (*proto.Conn, *progress.Member) {
	if ep == nil {
		return nil, nil
	}
	return ep.conn, &ep.member
}

func (r *Region) checkCondition(offset, size int, c Condition) error {
	switch {
	case size != 4 && size != 8:
		return badSize(size)
	case c.Is == 0 || c.Is >= Less|Equal|Greater:
		return fmt.Errorf("the comparison is %d, which is none of Equal, NotEqual, Less and the others", uint8(c.Is))
	case size == 4 && c.Value>>32 != 0:
		return tooWide(c.Value)
	case c.From != nil && c.From.node != r.node:
		return errors.New("the endpoint belongs to another node")
	}
	return r.checkWord(offset, size)
}
