package proto

import "slices"

// This file is the simulation's concurrent handler, and its workers.

// concurrentID is the handler id that is served concurrently.
const concurrentID = 2

// crew is the workers of one Service.
type crew struct {
	*Service
	awake   int // these are about to call Next
	workers int
	running []*Job
}

// jobs returns the peer's messages that a concurrent handler is working on.
func (s *side) jobs(id int) (jobs []*Job) {
	for _, w := range s.host.handlers[id].crews {
		for _, job := range w.running {
			if job.Conn == s.conn {
				jobs = append(jobs, job)
			}
		}
	}
	return jobs
}

// queuedJobs calls f for each of the peer's messages that w has yet to take.
func (w *crew) queuedJobs(s *side, f func(*Delivery)) {
	for _, q := range s.peerQueues {
		for n := q.waiting.Head; n != nil && q.service == w.Service; n = n.Next {
			f(&n.Item.Delivery)
		}
	}
}

// notePeerQueues keeps a connection's queues, which it lets go of when it closes.
func (s *side) notePeerQueues() {
	for _, q := range s.conn.Active.peerQueues {
		if !slices.Contains(s.peerQueues, q) {
			s.peerQueues = append(s.peerQueues, q)
		}
	}
}

// work is one turn of a worker, and reports whether any was awake.
func (r *run) work(h *host) bool {
	l := &h.handlers[concurrentID]
	for len(l.crews) > 0 && l.crews[0].workers == 0 {
		l.crews = l.crews[1:]
	}
	if len(l.crews) == 0 {
		return false
	}
	switch w := l.crews[0]; {
	case w.awake > 0 && (len(w.running) == 0 || !r.oneIn(4)):
		w.awake--
		r.next(h, w, nil)
	case len(w.running) > 0 && r.oneIn(4):
		job := pick(r, w.running...)
		r.note(h, "worker", "is stalled or goes on")
		job.SetStalled(job.stalls == 0)
	case len(w.running) > 0:
		r.finishJob(h, w, r.rng.IntN(len(w.running)))
	default:
		return false
	}
	return true
}

func (r *run) next(h *host, w *crew, before *Job) {
	listen := new(Op)
	job, step := w.Next(before, listen)
	switch step {
	case Retire:
		r.note(h, "worker", "retires")
		w.workers--
		return
	case AwaitMessage:
		c := r.newCall(h, nil, Listen, 0)
		c.op, c.after = listen, func() { w.awake++ }
		c.waits = func() bool { return w.awake > 0 || !w.hasJob() && (!w.closed || w.queued > 0) }
		r.begins(c)
		return
	case HireAndWork:
		r.note(h, "worker", "hires")
		w.workers++
		w.awake++
	case Work:
	}
	s := job.Conn.Owner.(*side)
	if job.Late() {
		r.awaitCheck(&job.Delivery)
	}
	if !s.conn.Active.Start(job) {
		r.note(s, "worker", "skips a message")
		r.next(h, w, job)
		return
	}
	w.running = append(w.running, job)
	r.checkLimit(h, w, s)
	r.takeDelivery(&job.Delivery, concurrentID, Ticket{Job: job})
}

// checkLimit follows the start of one of s's jobs.
func (r *run) checkLimit(h *host, w *crew, s *side) {
	unstalled, ofPeer := 0, 0
	for _, job := range w.running {
		if job.stalls == 0 {
			unstalled++
		}
		if job.Conn == s.conn {
			ofPeer++
		}
	}
	if unstalled > w.limit || ofPeer > w.limit || w.workers == len(w.running) {
		r.fail(7, "%v has %d workers with a limit of %d, and runs %d jobs, %d of them for %v",
			h, w.workers, w.limit, unstalled, ofPeer, s)
	}
}

func (r *run) finishJob(h *host, w *crew, i int) {
	job := w.running[i]
	s := job.Conn.Owner.(*side)
	w.running = slices.Delete(w.running, i, i+1)
	s.owed = slices.DeleteFunc(s.owed, func(call *IncomingCall) bool { return call == job.Incoming })
	if job.Context.Open() {
		r.failCall(s, &job.Context)
	}
	s.conn.Active.Finish(job)
	r.next(h, w, job)
}
