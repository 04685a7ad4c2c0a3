package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"time"
)

const (
	pollTimeout     = time.Second
	lossPollTimeout = time.Second / 5 // for an inquiry that has a lost rank to fall back on
	verdictTimeout  = time.Second / 2
	endTimeout      = 5 * time.Second

	// lateTimeout is how long a hub whose job could not begin stays, to tell the ranks that are
	// still dialling why. They would otherwise find only that rank 0 is missing.
	lateTimeout = 2 * time.Second

	// A rank is sent each of these once at most: a seat, a table, a poll, a verdict and a leave.
	// Its outbox has room for those, for a ping, and for maxReplies records that follow reports.
	maxReplies = 3 * maxSuspects
	outboxSize = 5 + 1 + maxReplies
)

// The hub runs beside rank 0, and has a line to every rank, that one included. It hands out
// the table, and since it sees each rank end, it decides who is to blame when the job fails.
// It has no part in a collective call that succeeds.
//
// One goroutine runs its methods, but for those that say otherwise.
type hub struct {
	port    port
	partial bool

	seats     []seat
	arrivals  int
	assembled bool
	inquiry   *inquiry
	verdict   []byte // encoded; a job has at most one
	leavers   []int  // the ranks that have begun to close, in that order
	over      bool   // rank 0 has gone

	// late is set if a rank was lost or left before the job began. It ends the wait for the others.
	late <-chan time.Time

	events  chan func()
	life    context.Context
	end     context.CancelFunc
	writers sync.WaitGroup
	tasks   sync.WaitGroup
	done    chan struct{}
}

type presence uint8

const (
	absent presence = iota
	present
	left
	lost
)

type seat struct {
	presence presence
	entry    string
	outbox   chan parcel // of a rank that is present
	latest   record      // its answer, or what it said as it closed

	closing   bool
	suspicion suspicion
}

// offer queues a record for a rank that is present, unless limit records wait already.
func (s *seat) offer(r record, limit int) {
	if s.presence == present && len(s.outbox) < limit {
		s.outbox <- parcel{bytes: r.encode()}
	}
}

// A parcel is a record on its way. If it has a receipt, that is told when the rank has it.
type parcel struct {
	bytes   []byte
	receipt chan<- struct{}
}

// startHub takes over a port that listens. The hub ends when rank 0 leaves or is lost.
func startHub(p port, size int, partial bool) *hub {
	h := &hub{port: p, partial: partial, seats: make([]seat, size), events: make(chan func()), done: make(chan struct{})}
	h.life, h.end = context.WithCancel(context.Background())
	h.tasks.Go(func() { acceptAll(h.life, p, &h.tasks, h.serve) })
	go h.run()
	return h
}

func (h *hub) run() {
	defer close(h.done)
	for !h.over || h.inquiry != nil || h.late != nil && h.arrivals < len(h.seats) {
		var timeout <-chan time.Time
		if h.inquiry != nil {
			timeout = h.inquiry.timeout
		}
		select {
		case event := <-h.events:
			event()
		case <-timeout:
			h.conclude()
		case <-h.late:
			h.late = nil
		}
	}
	if h.seats[0].presence == left {
		tell(h.seats, parcel{bytes: h.parting().encode()})
	}
	h.end()
	for rank := range h.seats {
		h.unseat(rank, left)
	}
	written := make(chan struct{})
	h.tasks.Go(func() { h.writers.Wait(); close(written) })
	select {
	case <-written:
	case <-time.After(endTimeout):
	}
	_ = h.port.Close() // a rank that misses its last records finds rank 0 lost
	h.tasks.Wait()
}

// do has the hub's goroutine run event, unless it has ended. It is for other goroutines.
func (h *hub) do(event func()) {
	select {
	case h.events <- event:
	case <-h.life.Done():
	}
}

// await returns when the hub has ended, once rank 0 has hung up. If that was seated, the hub
// ends by itself when it has read so far. It is for other goroutines.
func (h *hub) await() {
	h.do(func() { h.over = h.over || h.seats[0].presence == absent })
	select {
	case <-h.done:
	case <-time.After(endTimeout): // another caller has rank 0's seat
		h.do(func() { h.over = true })
		<-h.done
	}
}

// serve reads one line, on a goroutine of its own.
func (h *hub) serve(l link, greeted func() bool) {
	hello, err := readRecord(l, maxFromRank)
	if !greeted() || err != nil || hello.Kind != kindHello {
		l.Abort()
		return
	}
	refusal := make(chan []byte, 1)
	h.do(func() { refusal <- h.admit(l, hello) })
	select {
	case verdict := <-refusal:
		if verdict != nil {
			lastWord(l, verdict)
			h.do(func() { h.turnedAway(hello.Rank) })
			return
		}
	case <-h.life.Done():
		return
	}
	for {
		r, err := readRecord(l, maxFromRank)
		if err != nil {
			l.Abort()
			h.do(func() { h.lose(hello.Rank, err) })
			return
		}
		h.do(func() { h.hear(hello.Rank, r) })
		if r.Kind == kindLeave {
			l.Abort()
			return
		}
	}
}

// admit seats a rank, or returns the verdict that refuses it.
func (h *hub) admit(l link, hello record) (refusal []byte) {
	rank := hello.Rank
	refuse := func(format string, args ...any) []byte {
		return record{Kind: kindVerdict, Ranks: []int{rank}, Why: fmt.Sprintf(format, args...)}.encode()
	}
	_, bad := parseEntry(hello.Entry)
	switch {
	case hello.Size != len(h.seats) || rank < 0 || rank >= len(h.seats):
		return refuse("this process is rank %d of %d, but rank 0's job has %d", rank, hello.Size, len(h.seats))
	case bad != nil:
		return refuse("rank 0 refuses the address of rank %d: %v", rank, bad)
	case h.seats[rank].presence == left && h.assembled: // it has come for the next job
		l.Abort()
		return []byte{}
	case h.seats[rank].presence != absent:
		return refuse("another process has joined as %s", h.name(rank))
	case h.assembled:
		return refuse("the job has begun without rank %d", rank)
	case h.verdict != nil:
		return h.verdict
	}
	outbox := make(chan parcel, outboxSize)
	h.seats[rank] = seat{presence: present, entry: hello.Entry, outbox: outbox}
	outbox <- parcel{bytes: record{Kind: kindSeat}.encode()}
	h.writers.Go(func() { deliver(h.life, l, outbox) })
	h.arrivals++
	if h.arrivals == len(h.seats) {
		h.assemble()
	}
	return nil
}

// turnedAway counts a rank that came after the job had failed to begin, and has been told so.
func (h *hub) turnedAway(rank int) {
	if h.late != nil && rank >= 0 && rank < len(h.seats) && h.seats[rank].presence == absent {
		h.arrivals++
	}
}

// deliver writes a line, on a goroutine of its own, so that a stopped rank holds no other up.
// The line's reader meets any error too.
func deliver(ctx context.Context, l link, outbox <-chan parcel) {
	for p := range outbox {
		_, _ = l.Write(p.bytes)
		if p.receipt != nil {
			_ = l.Flush(ctx)
			p.receipt <- struct{}{}
		}
	}
}

// tell queues a record for the ranks of those seats that are present, and counts them.
func tell(seats []seat, p parcel) (told int) {
	for i := range seats {
		if seats[i].presence == present {
			seats[i].outbox <- p
			told++
		}
	}
	return told
}

func (h *hub) unseat(rank int, now presence) {
	if s := &h.seats[rank]; s.presence == present {
		s.presence = now
		close(s.outbox)
	}
}

// assemble begins the job with the ranks that are present.
func (h *hub) assemble() {
	h.assembled = true
	lines := make([]string, len(h.seats))
	for rank, s := range h.seats {
		if s.presence == present {
			lines[rank] = s.entry
		}
	}
	tell(h.seats, parcel{bytes: record{Kind: kindTable, Job: rand.Text(), Table: packTable(lines)}.encode()})
	if missing := h.ranks(func(s seat) bool { return s.presence != present }); missing != nil {
		h.pass(record{Ranks: missing, Cause: causeLost, Why: "the job began without " + nameRanks(missing, h.host)})
	}
}

func (h *hub) hear(rank int, r record) {
	if h.seats[rank].presence != present {
		return
	}
	r.Ranks = inJob(r.Ranks, len(h.seats))
	switch r.Kind {
	case kindComplaint:
		h.complaint(rank, r)
	case kindAnswer:
		h.seats[rank].latest = r
		h.answered(rank)
	case kindSuspect:
		for _, suspect := range r.Ranks[:min(len(r.Ranks), maxSuspects)] {
			h.suspect(rank, suspect)
		}
	case kindPong:
		h.acquit(rank)
	case kindVerdict: // The ranks have not waited for a hub that was stopped.
		h.pass(r)
	case kindClosing:
		h.closing(rank, r)
		h.clear(rank, rank)
	case kindLeave:
		h.closing(rank, r)
		h.unseat(rank, left)
		h.acquit(rank)
		h.answered(rank)
		h.over = h.over || rank == 0
		if !h.assembled {
			h.spoil(record{Ranks: []int{rank}, Cause: causeLeft, Why: h.name(rank) + " has left before the job began"})
		}
	}
}

// closing notes that a rank will enter no more calls than r says.
func (h *hub) closing(rank int, r record) {
	s := &h.seats[rank]
	if !s.closing {
		h.leavers = append(h.leavers, rank)
	}
	s.closing, s.latest = true, r
}

func (h *hub) lose(rank int, err error) {
	if h.seats[rank].presence != present {
		return
	}
	h.unseat(rank, lost)
	h.over = h.over || rank == 0
	verdict := record{Ranks: []int{rank}, Cause: causeLost, Why: lossOf(h.name(rank), err)}
	if h.assembled {
		h.loss(rank, verdict)
	} else {
		h.spoil(verdict)
	}
}

// spoil fails a job that has not begun, for one rank that has gone, unless it can do without that.
func (h *hub) spoil(verdict record) {
	rank := verdict.Ranks[0]
	if h.verdict != nil || h.partial && rank != 0 {
		return
	}
	if rank != 0 {
		h.late = time.After(lateTimeout)
	}
	h.pass(verdict)
}

func (h *hub) ranks(where func(seat) bool) (ranks []int) {
	for rank, s := range h.seats {
		if where(s) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (h *hub) host(rank int) string {
	e, _ := parseEntry(h.seats[rank].entry) // an absent rank has none
	return e.host
}

func (h *hub) name(rank int) string { return nameRanks([]int{rank}, h.host) }
