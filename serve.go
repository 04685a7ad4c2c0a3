package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"

	"github.com/weftcomm/weft/internal/proto"
)

// ConcurrentHandler takes an active message or a call, beside others. It may block, and may call
// anything of Weft's. It answers a call with Incoming.Reply, or fails it by returning an error, which
// the caller gets as a *CallError. A return without a reply fails the call too, and so does a panic,
// which is logged. An error that no caller waits for is logged.
//
// The context has the caller's deadline. It ends when the caller gives up, closes or is lost before
// it has been answered, when the node closes, and when the handler returns.
//
// Middleware is a function that takes one ConcurrentHandler and returns another.
type ConcurrentHandler func(ctx context.Context, in *Incoming) error

const (
	defaultHandlerLimit = 1024
	maxHandlerLimit     = 1 << 20
)

// Serve has h take the active messages and calls for id, which is from 0 to 1023, each on a goroutine
// of its own. Up to limit run at once; 0 means 1,024, and the most is 1,048,576. Further messages
// wait, and the peers take turns. Set handlers before peers can send to them.
//
// A handler that has waited 100 ms for a peer that moves no bytes, as in a fetch or a reply, counts only
// against that peer's messages, so a stopped client delays the others by about that long. If such
// a peer goes on, more than limit handlers can be running for a time.
//
// A nil h removes the id's handler, as it does for Handle.
func (n *Node) Serve(id, limit int, h ConcurrentHandler) error {
	if limit < 0 || limit > maxHandlerLimit {
		return fmt.Errorf("weft: serve id %d: %w: the limit is %d, and must be from 0 to %d",
			id, ErrLimit, limit, maxHandlerLimit)
	}
	if h == nil {
		return n.setHandler("serve", id, nil)
	}
	return n.setHandler("serve", id, func() (func(done chan<- struct{}), error) {
		queue, err := n.engine.OpenService(id, cmp.Or(limit, defaultHandlerLimit))
		s := &service{node: n, id: id, handler: h, queue: queue}
		return s.run, err
	})
}

// service is the goroutines that run one ConcurrentHandler.
type service struct {
	node    *Node
	id      int
	handler ConcurrentHandler
	queue   *proto.Service
	workers sync.WaitGroup
}

// run closes done when the handler has been removed, and has taken its last message.
func (s *service) run(done chan<- struct{}) {
	s.hire(nil)
	s.workers.Wait()
	close(done)
}

func (s *service) hire(finished *proto.Job) { s.workers.Go(func() { s.work(finished) }) }

// work is a worker. It waits as a user's goroutine does, so a message reaches an idle one with no switch of
// goroutines. The job is nil, or is that of a worker that it replaces.
func (s *service) work(job *proto.Job) {
	defer func() {
		if job != nil { // The handler has ended this goroutine.
			s.hire(job)
		}
	}()
	var listen proto.Op
	for {
		var step proto.Step
		job, step = s.queue.Next(job, &listen)
		switch step {
		case proto.Retire:
			return
		case proto.AwaitMessage:
			_ = s.node.driver.Wait(context.Background(), &listen) // The context does not end.
		case proto.HireAndWork:
			s.hire(nil)
			s.handle(job)
		case proto.Work:
			s.handle(job)
		}
	}
}

var (
	errNoReply  = errors.New("it returned without a reply")
	errPanicked = errors.New("it panicked, as the peer's log shows")
)

func (s *service) handle(job *proto.Job) {
	ep := endpointOf(job.Conn)
	if !ep.startJob(job) {
		return
	}
	var err error
	abandoned := false
	began := s.node.clock.Now()
	defer func() {
		if p := recover(); p != nil {
			err = errPanicked
			s.log(slog.LevelError, "weft: a handler panicked", ep, "panic", p, "stack", string(debug.Stack()))
		}
		s.queue.Counts.Latency.Add(s.node.clock.Now()-began, 1)
		s.finish(ep, job, err, abandoned)
	}()
	err = s.handler((*callContext)(&job.Context), &Incoming{Peer: ep, ID: s.id, Header: job.Header(), job: job})
	if err != nil {
		// The error's methods are the program's code, so they run where a panic is recovered.
		abandoned = errors.Is(err, ErrAbandoned)
		code, text := flatten(err)
		err = &CallError{Code: code, Message: text}
	}
}

func (ep *Endpoint) startJob(job *proto.Job) bool {
	if job.Late() {
		limited, stop := context.WithTimeout(ep.node.life, stallTime)
		defer stop()
		if !ep.awaitCheck(limited, &job.Delivery) {
			job.SetStalled(true)
			ep.awaitCheck(ep.node.life, &job.Delivery)
			job.SetStalled(false)
		}
	}
	ep.member.Lock()
	defer ep.unlock()
	return ep.conn.Active.Start(job)
}

// finish follows the return of a handler. It fails the call if that has no answer. With abandoned set,
// the handler's error says that its caller had given up.
func (s *service) finish(ep *Endpoint, job *proto.Job, err error, abandoned bool) {
	ctx := (*callContext)(&job.Context)
	told, cutShort := false, abandoned || err != nil && ctx.Err() != nil
	ep.withLock(func() {
		if job.Context.Open() {
			err, told = cmp.Or(err, errNoReply), true
			code, text := flatten(err)
			ep.conn.Active.Fail(&job.Context, code, text)
		}
		if err != nil {
			s.queue.Counts.Failed.Add(1)
		}
		cutShort = cutShort || job.Incoming != nil && !job.Context.Answered()
		ep.conn.Active.Finish(job)
	})
	if err == nil || told || errors.Is(err, errPanicked) {
		return
	}
	level := slog.LevelWarn
	if cutShort {
		level = slog.LevelDebug
	}
	s.log(level, "weft: a handler returned an error that no caller waits for", ep, "err", err)
}

func (s *service) log(level slog.Level, message string, ep *Endpoint, args ...any) {
	args = append([]any{"id", s.id, "peer", ep.String()}, args...)
	s.node.logger().Log(context.Background(), level, message, args...)
}
