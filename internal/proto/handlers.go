package proto

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/diag/latency"
)

// handler is what the engine keeps for an id that has had a handler. At most one of inbox and service is set.
type handler struct {
	inbox   *Inbox
	service *Service
	counts  HandlerCounts
}

// HandlerCounts has fields of weft.HandlerStats, which documents them. They need no lock.
type HandlerCounts struct {
	Failed, NotStarted, Abandoned atomic.Uint64
	Latency                       latency.Histogram
}

// handler returns the entry for id, or nil. The caller holds e.mu, as it does for vacantHandler.
func (e *Engine) handler(id int) *handler {
	if id < len(e.handlers) {
		return e.handlers[id]
	}
	return nil
}

// vacantHandler returns the entry for id if a handler may be set there.
func (e *Engine) vacantHandler(id int) (*handler, error) {
	switch h := e.handler(id); {
	case e.closeErr() != nil:
		return nil, e.closeErr()
	case h == nil:
		e.handlers = append(e.handlers, make([]*handler, max(id+1-len(e.handlers), 0))...)
		e.handlers[id] = new(handler)
	case h.inbox != nil || h.service != nil:
		return nil, errors.New("the id has a handler already")
	}
	return e.handlers[id], nil
}

// CloseHandler has later messages for id refused. Those that wait can still be taken.
func (e *Engine) CloseHandler(id int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if h := e.handler(id); h != nil {
		h.close()
	}
}

func (h *handler) close() {
	if h.inbox != nil {
		h.inbox.close()
	}
	if h.service != nil {
		h.service.close()
	}
	h.inbox, h.service = nil, nil
}

// CountsOf returns the counts of an id that has had a handler.
func (e *Engine) CountsOf(id int) *HandlerCounts {
	e.mu.Lock()
	defer e.mu.Unlock()
	return &e.handlers[id].counts
}

// HandlerState describes an id that has had a handler.
type HandlerState struct {
	ID, Queued, Running int
	Counts              *HandlerCounts
}

// Handlers describes each id that has had a handler, in rising order.
func (e *Engine) Handlers() (states []HandlerState) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id, h := range e.handlers {
		if h != nil {
			states = append(states, HandlerState{ID: id, Counts: &h.counts})
		}
	}
	add := func(id, queued, running int) {
		i, _ := slices.BinarySearchFunc(states, id, func(s HandlerState, id int) int { return s.ID - id })
		states[i].Queued += queued
		states[i].Running += running
	}
	for _, in := range e.inboxes {
		add(in.id, in.queue.Len(), int(in.working.Load()))
	}
	for _, s := range e.services {
		add(s.id, s.queued, s.jobs.Len)
	}
	return states
}

// maxLeftover bounds the memory of the messages that still wait for their handlers after this side has
// closed their connections. Credit does not bound those.
const maxLeftover = 64 << 20

func (d *Delivery) cost() int { return 2*len(d.frame) + 256 }

// keepLeftover counts d against maxLeftover, and reports whether it fits. All fit if no more connections can come.
func (e *Engine) keepLeftover(d *Delivery) bool {
	if e.leftoverBytes+d.cost() > maxLeftover && e.closeErr() == nil {
		return false
	}
	e.leftoverBytes += d.cost()
	return true
}
