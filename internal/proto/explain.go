package proto

import (
	"cmp"
	"fmt"
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file says what a pending operation waits for. explain_match.go has the part for
// messages that have not met their receives.

// explainer describes the operations of one connection, or those that name none. Its methods are called
// under the engine's lock, and that of the connection if there is one.
type explainer struct {
	engine     *Engine
	conn       *Conn
	peerStatus *wire.PeerStatus // It is nil unless the peer has just sent a StatusReply.
	trouble    string
	waiting    string // This caches the result of unmatched.
}

func (c *Conn) explainer(asked bool) explainer {
	x := explainer{engine: c.engine, conn: c, trouble: c.Trouble(asked)}
	if asked {
		x.peerStatus = c.Status.reply
	}
	return x
}

// Overdue adds to the error of a deadline what op waits for, if it is still running. It goes by
// what this side knows.
func (c *Conn) Overdue(cause error, op *Op) error {
	x := c.explainer(false)
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	return x.overdue(cause, op)
}

// Overdue is Conn.Overdue for one of the engine's own operations.
func (e *Engine) Overdue(cause error, op *Op) error {
	e.mu.Lock()
	c := op.adopter
	if c == nil {
		c = op.Conn
	}
	if c == nil {
		defer e.mu.Unlock()
		x := explainer{engine: e}
		return x.overdue(cause, op)
	}
	e.mu.Unlock()
	c.guard.Lock()
	defer c.guard.Unlock()
	return c.Overdue(cause, op)
}

func (x *explainer) overdue(cause error, op *Op) error {
	if !op.Running() {
		return cause
	}
	return &overdueError{cause, op.what() + ": " + x.why(op)}
}

// overdueError is a net.Error, as its cause is.
type overdueError struct {
	cause error
	why   string
}

func (o *overdueError) Error() string { return o.cause.Error() + " (" + o.why + ")" }
func (o *overdueError) Unwrap() error { return o.cause }
func (*overdueError) Timeout() bool   { return true }
func (*overdueError) Temporary() bool { return true }

// AnswerTime is how long a peer has for a StatusRequest before its silence counts against it.
const AnswerTime = 500 * time.Millisecond

// Trouble says what is wrong with the peer itself, if anything is known to be. With asked
// set, the caller has waited for the answer to a StatusRequest.
func (c *Conn) Trouble(asked bool) string {
	switch {
	case c.lost != nil:
		return c.lost.Error()
	case c.finReceived && !c.closing:
		return "the peer has closed the endpoint"
	case c.ended:
		return ""
	}
	state := c.Status.inspect(asked)
	since, open := c.Status.Unanswered()
	silence := "the peer's node has not answered for " + Span(c.engine.date()-since)
	switch {
	case state == transport.PeerStopped:
		return "the peer's process is stopped, by a signal or a debugger"
	case state == transport.Unacknowledged:
		return "the peer's host does not acknowledge what is sent again, so it or the network is down"
	case !open || !asked && c.engine.date()-since < AnswerTime:
		return ""
	case state == transport.ZeroWindow || state == transport.Acknowledged:
		return silence + ", though its host does, so its process is stopped or gets no processor"
	}
	return silence
}

// Span formats a duration as briefly as a person would.
func Span(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case d < 10*time.Second:
		return fmt.Sprintf("%.1f s", d.Seconds())
	case d < 10*time.Minute:
		return fmt.Sprintf("%d s", d/time.Second)
	case d < 10*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	}
	return fmt.Sprintf("%d h", d/time.Hour)
}

func count[T int | uint64](n T, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return fmt.Sprintf("%d %ss", n, thing)
}

var relations = [...]string{
	Less: "<", Equal: "==", Greater: ">", Less | Equal: "<=", Greater | Equal: ">=", Less | Greater: "!=",
}

func (op *Op) what() string {
	a, size := &op.access, count(op.Len, "byte")
	switch op.Kind {
	case Send:
		return fmt.Sprintf("send of %s with tag %s", size, tagText(op.Tag))
	case SendSync:
		return fmt.Sprintf("synchronous send of %s with tag %s", size, tagText(op.Tag))
	case Recv:
		if op.Described {
			return "receive for tag " + tagText(op.Tag)
		}
		return "receive for " + patternText(op.Tag, op.ignore)
	case Claim, discard:
		return op.whatOfClaim()
	case Probe:
		return "probe for " + patternText(op.Tag, op.ignore)
	case Put, Get:
		verb := map[Kind]string{Put: "put", Get: "get"}[op.Kind]
		if a.Batch != nil {
			return fmt.Sprintf("%s of %s in %s", verb, size, count(a.spans(), "block"))
		}
		return fmt.Sprintf("%s of %s at offset %d", verb, size, a.Offset)
	case Atomic, FetchAtomic:
		return fmt.Sprintf("atomic operation at offset %d", a.WordOffset)
	case Watch:
		w := op.condition
		return fmt.Sprintf("wait for the word at offset %d to be %s %d", w.Offset, relations[w.Is], w.Value)
	case Active:
		return fmt.Sprintf("active message of %s for id %d", size, op.channel.id)
	case Reply:
		return "reply of " + size
	case StreamWrite:
		return fmt.Sprintf("write of %s to the stream", count(op.want, "byte"))
	default:
		return map[Kind]string{
			Flush: "flush", Fence: "fence", Attach: "attach to a region", Call: "call", Fetch: "fetch of a payload",
			StreamRead: "read from the stream", closure: "close",
		}[op.Kind]
	}
}

func (x *explainer) why(op *Op) string {
	if x.trouble != "" {
		return x.reason(op) + "; " + x.trouble
	}
	return x.reason(op)
}

const (
	forReceipt = "all its bytes have been handed on, and the peer's node has yet to say that it has them"
	forAnswer  = "the peer's node has yet to answer"
	forGPU     = "a copy on this side's GPU has not finished"
)

func (x *explainer) reason(op *Op) string {
	c := x.conn
	switch op.state {
	case posted, probing:
		return x.forMessage(op)
	case watching:
		return x.forWord(op)
	case calling, settling:
		if request := op.calling.other; request != nil && request.Pending() {
			return x.behind(request)
		}
		return "the peer's handler has not replied"
	case allocating:
		return "the memory for its reply is being allocated"
	case copying:
		return forGPU
	case offloaded:
		return "the network's devices have not completed it"
	case behindStandIn:
		return "an earlier receive of its message was cancelled, and " + x.reason(op.message.standIn)
	case awaitingRestart:
		return forAnswer
	case awaitingAck:
		return forReceipt
	case receiving, awaitingReply:
		if op.task != nil && op.task.opcode == transport.OpRecv {
			return fmt.Sprintf("at least %d of its %d bytes have come, and %s", op.moved, op.want, x.forBytes(op))
		}
		if op.state == receiving || op.Kind == Get && op.moved > 0 {
			return fmt.Sprintf("%d of its %d bytes have come, and %s", op.moved, op.want, x.forBytes(op))
		}
		return forAnswer
	case queued:
		return x.forStart(op)
	case awaitingCTS:
		return x.forCTS(op)
	case sendingData, inPlacePending:
		return fmt.Sprintf("%d of its %d bytes have been handed on, and %s", op.moved, op.want, x.forRoom(op))
	default:
	}
	switch {
	case op.Kind == StreamRead:
		return "the peer has written nothing more"
	case op.queue == &c.flusher.awaitingAck:
		return forAnswer
	case op.Kind == Fence:
		return x.behind(cmp.Or(c.initiator.queue.First(), c.initiator.reads.First(), c.native.ops.First()))
	case op.Kind == closure && c.unfinished.Empty():
		for _, send := range c.sender.outgoing.oldest(1, (*Op).isEagerSync) {
			return x.behind(send)
		}
	}
	return x.behind(c.unfinished.First())
}

// behind explains a flush, a fence or a close by the first operation that it waits for, if any.
func (x *explainer) behind(op *Op) string {
	switch {
	case op != nil:
		return fmt.Sprintf("it is behind this side's %s: %s", op.what(), x.reason(op))
	case x.conn.native.cancelledAtomics > 0:
		return "a device is still at work on an atomic operation that was cancelled"
	}
	return forAnswer
}

func (x *explainer) forBytes(op *Op) string {
	switch {
	case x.conn.gpu.copying:
		return forGPU
	case op.task != nil:
		return x.mover() + " are to bring the rest"
	}
	return "the peer's node is to send the rest"
}

// mover names the connection's mover.
func (x *explainer) mover() string {
	if x.conn.rdma != nil {
		return "the network's devices"
	}
	return "the stripes"
}

func (x *explainer) forRoom(op *Op) string {
	switch c := x.conn; {
	case op.inRounds:
		return "the stripes are to take the rest, as the peer's node asks for it"
	case op.gpu.offered != 0:
		return "the peer's GPU is to copy the rest"
	case c.full || op.state == inPlacePending || c.gpu.awaitsSlot(op):
		return "the path is full until the peer's node takes what has been sent"
	case c.gpu.copying:
		return forGPU
	}
	return "it waits for its turn behind other traffic"
}

// forStart explains an operation in a queue of those that are to be posted.
func (x *explainer) forStart(op *Op) string {
	c := x.conn
	switch first := op.queue.First(); {
	case op.queue == &c.sender.queue && c.credit.left.Messages <= 0:
		return "it has no credit: the peer holds as many unmatched messages as its Config.MaxUnmatched allows" +
			x.theirReceives()
	case op.Kind == Active && !op.channel.covers(c.Active.frameSize(first)):
		return "it has no credit: the peer's handler has yet to take the earlier messages for that id"
	case op.Kind == StreamWrite && c.Stream.credit == 0:
		return fmt.Sprintf("it has no credit: the peer has yet to read the last %d MiB", wire.StreamWindow>>20)
	case op.queue == &c.initiator.queue && first.Kind.needsReply() && c.initiator.openReads >= wire.MaxReads:
		return fmt.Sprintf("the peer's node has yet to answer %d earlier operations, which is the limit",
			c.initiator.openReads)
	case first.inRounds:
		return x.behind(first)
	default:
		return x.forRoom(first)
	}
}

func (x *explainer) forWord(op *Op) string {
	r := op.region
	is := "the word on the GPU does not meet the condition, and "
	if !r.CUDA.OnDevice() {
		is = fmt.Sprintf("the word is %d, and ", r.load(op.condition))
	}
	attached := 0
	for g := range r.grants.UpTo(scanned) {
		if op.Conn == nil || g.conn == op.Conn {
			attached++
		}
	}
	switch {
	case r.Rights&^wire.CanRead == 0:
		return is + "the region lets no peer write"
	case r.grants.Empty():
		return is + "no peer has attached the region"
	case op.Conn == nil:
		return is + "no peer that has attached the region has changed that"
	case attached == 0 && r.grants.Len <= scanned:
		return is + "the peer has not attached the region"
	}
	return is + "the peer has not changed that"
}
