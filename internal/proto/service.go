package proto

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/wire"
)

// Service holds the active messages for a concurrent handler, and gives them to the goroutines that run it, its
// workers. Each peer has a queue of its own, and the peers take turns. The engine's lock guards it.
//
// A worker calls Next, and then Start and Finish for the Job that it gets. A worker with no Job is idle. One always
// is, so that a goroutine waits on the node and has its links polled.
type Service struct {
	Counts *HandlerCounts

	engine *Engine
	id     int
	limit  int
	closed bool

	ready   container.List[peerQueue] // These have a Job that their own share of the limit allows.
	queued  int
	jobs    container.List[Job] // The workers have these.
	counted int                 // This many of jobs count against the limit.

	idle      int
	listeners container.List[Op] // These idle workers wait. The last came last, and may still be spinning.
}

// maxListeners is the most idle workers that a Service keeps.
const maxListeners = 256

// peerQueue is one connection's part of a Service.
type peerQueue struct {
	service *Service
	waiting container.List[Job]
	running int
	place   container.Node[peerQueue]
	isReady bool
}

// Job is a message for a concurrent handler. Its memory is never reused.
type Job struct {
	Delivery

	// Context is Delivery.Incoming if the message is a call. For any message, it ends with Finish.
	Context IncomingCall

	finished bool // The connection's lock guards it.

	// The engine's lock guards these.
	peer     *peerQueue
	place    container.Node[Job]
	since    time.Duration
	stalls   int  // This many of its operations wait for a peer that does not move.
	released bool // Its worker is done with it.
	leftover bool // It counts in Engine.leftoverBytes.
}

// OpenService starts to keep the messages for a handler id, of which up to limit are worked on at once.
// The caller starts one worker.
func (e *Engine) OpenService(id, limit int) (*Service, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	h, err := e.vacantHandler(id)
	if err != nil {
		return nil, err
	}
	h.service = &Service{Counts: &h.counts, engine: e, id: id, limit: limit, idle: 1}
	e.services = append(slices.DeleteFunc(e.services, (*Service).over), h.service)
	return h.service, nil
}

func (s *Service) over() bool { return s.closed && s.queued == 0 && s.jobs.Empty() }

// queueJob gives s a job that has come on ch. The caller holds the engine's lock.
func (am *ActiveMessages) queueJob(s *Service, ch *channel, job *Job) {
	if ch.peer == nil || ch.peer.service != s {
		ch.peer = &peerQueue{service: s}
		ch.peer.place.Item = ch.peer
		spent := func(q *peerQueue) bool { return q.service.closed && q.waiting.Empty() }
		am.peerQueues = append(slices.DeleteFunc(am.peerQueues, spent), ch.peer)
	}
	job.peer, job.place.Item = ch.peer, job
	job.peer.waiting.Push(&job.place)
	s.queued++
	s.update(job.peer)
	s.wake()
}

func newJob(d *Delivery) *Job {
	job := &Job{Delivery: *d}
	job.frame = bytes.Clone(d.frame)
	job.Context.Conn, job.Context.Concurrent = d.Conn, true
	return job
}

// update puts q in s.ready, or takes it out.
func (s *Service) update(q *peerQueue) {
	ready := !q.waiting.Empty() && q.running < s.limit
	switch {
	case ready && !q.isReady:
		s.ready.Push(&q.place)
	case !ready && q.isReady:
		s.ready.Remove(&q.place)
	}
	q.isReady = ready
}

func (s *Service) hasJob() bool { return !s.ready.Empty() && s.counted < s.limit }

// wake has a worker call Next if there is a Job, unless one is about to. That one wakes another in its turn, so a
// burst of short messages wakes few. Once the Service is spent, wake ends the workers that wait.
func (s *Service) wake() {
	if s.hasJob() && s.idle == s.listeners.Len {
		s.endListen()
	}
	for s.closed && s.queued == 0 && !s.listeners.Empty() {
		s.endListen()
	}
}

func (s *Service) endListen() {
	op := s.listeners.Tail.Item
	op.leave()
	s.engine.finish(op, nil)
}

// Step tells a worker what to do next.
type Step uint8

// The steps of a worker.
const (
	Work         Step = iota // It is to run the Job.
	HireAndWork              // It is to start another worker, and to run the Job.
	AwaitMessage             // It is to wait for its Op, and to call Next again.
	Retire                   // It is to end.
)

// Next is called by a worker, with no lock, and with the Job that it had before if there was one.
func (s *Service) Next(before *Job, listen *Op) (*Job, Step) {
	e := s.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if before != nil {
		s.release(before)
	}
	switch {
	case s.hasJob():
		return s.take()
	case s.closed && s.queued == 0 || s.listeners.Len >= maxListeners:
		s.idle--
		return nil, Retire
	}
	_ = e.begin(listen, Listen, nil) // The Op is not running, and no limit holds for a Listen.
	listen.join(&s.listeners, waiting)
	return nil, AwaitMessage
}

func (s *Service) take() (*Job, Step) {
	q := s.ready.First()
	job := q.waiting.First()
	s.dequeue(job)
	s.jobs.Push(&job.place)
	job.since = s.engine.date()
	s.counted++
	q.running++
	if q.isReady { // The other peers come first.
		s.ready.Remove(&q.place)
		q.isReady = false
	}
	s.update(q)
	step := HireAndWork
	if s.idle > 1 {
		s.idle--
		step = Work
	}
	s.wake()
	return job, step
}

func (s *Service) dequeue(job *Job) {
	job.peer.waiting.Remove(&job.place)
	s.queued--
	if job.leftover {
		s.engine.leftoverBytes -= job.cost()
	}
}

func (s *Service) release(job *Job) {
	job.released = true
	s.jobs.Remove(&job.place)
	if job.stalls == 0 {
		s.counted--
	}
	job.peer.running--
	s.update(job.peer)
	s.idle++
}

// SetStalled says that one of the job's operations waits for a peer that does not move, or has ceased to. Meanwhile
// the job counts only against that peer's messages, so that a stopped peer cannot use up the limit.
func (job *Job) SetStalled(stalled bool) {
	s := job.peer.service
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	switch {
	case job.released:
	case stalled:
		job.stalls++
		if job.stalls == 1 {
			s.counted--
			s.wake()
		}
	default:
		job.stalls--
		if job.stalls == 0 {
			s.counted++
		}
	}
}

// Start gives a job's credit back, and reports whether its handler is to run. If so, Finish follows.
// A job that is Late no longer AwaitsCheck.
func (am *ActiveMessages) Start(job *Job) (run bool) {
	c, s := am.conn, job.peer.service
	am.lookForCancels()
	am.refund(am.channel(s.id), len(job.frame))
	if job.Incoming != nil && c.closing {
		job.Incoming.unwanted = true
	}
	run = am.mayStart(&job.Delivery, s.Counts)
	if !run {
		am.Finish(job)
	} else if c.control.Len() > 0 {
		c.pumpSoon()
	}
	return run
}

// Finish follows the return of a job's handler. If the job is a call, that is no longer open.
func (am *ActiveMessages) Finish(job *Job) {
	job.finished = true
	am.unhandled--
	am.skip(&job.Delivery)
	job.Context.end(&errReturned)
	if c := am.conn; c.control.Len() > 0 {
		c.pumpSoon()
	}
}

// pruneServices is pruneInboxes for the services, and returns how many whole messages it has lost. Calls
// are not kept, but refused. The caller holds the engine's lock.
func (am *ActiveMessages) pruneServices(keep bool) (lost int) {
	for _, q := range am.peerQueues {
		s := q.service
		for n := q.waiting.Head; n != nil; {
			job := n.Item
			n = n.Next
			switch call := job.Incoming; {
			case call != nil && call.open:
				am.fail(call, wire.ShuttingDown, 0, "")
			case call != nil || job.id != 0:
			case keep && lost == 0 && s.engine.keepLeftover(&job.Delivery):
				job.leftover = true
				continue
			default:
				lost++
			}
			s.dequeue(job)
			s.Counts.NotStarted.Add(1)
			am.unhandled--
		}
		s.update(q)
		s.wake()
	}
	am.peerQueues = nil
	return lost
}

func (s *Service) close() {
	s.closed = true
	s.wake()
}

// listJobs lists the handlers that are running.
func (l *lister) listJobs(s *Service) {
	why := "it has not returned from one of this peer's messages"
	if s.queued > 0 {
		why += fmt.Sprintf("; %d are running, of at most %d, and %d more wait", s.jobs.Len, s.limit, s.queued)
	}
	for job := range s.jobs.UpTo(maxListed) {
		l.waits = append(l.waits, Wait{job.Conn, job.since, fmt.Sprintf("handler for id %d", s.id), why})
	}
	l.unlisted += max(s.jobs.Len-maxListed, 0)
}
