package control

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/peer"
)

const (
	pollTimeout     = time.Second     // Bounds the wait for the answers to a status poll.
	lossPollTimeout = time.Second / 5 // Replaces pollTimeout once there is a lost rank to blame.
	deliveryTimeout = time.Second / 2 // Bounds the wait for other ranks to receive a failure report.
	endTimeout      = 5 * time.Second // Bounds each step of the coordinator's shutdown.

	// lateTimeout is how long the coordinator stays after its job has failed to begin, to tell the ranks that
	// are still dialling why. They would otherwise find only that rank 0 is missing.
	lateTimeout = 2 * time.Second

	// A rank is sent six records at most once each: its admission, its local rank, the table, a poll, the
	// failure report and the last record. Its outbox has room for those, for a ping, and for maxReplies replies
	// to requests and provisional reports. So the coordinator never blocks on an outbox.
	maxReplies = 3 * maxSuspects
	outboxSize = 6 + 1 + maxReplies
)

// A Coordinator runs in rank 0's process, and has a control connection to every rank, rank 0 included. It
// hands out the address table. Since it sees each rank end, it also decides who is to blame when the job
// fails. It has no part in a collective call that succeeds.
//
// Its unexported methods run on the goroutine of run, unless they say otherwise.
type Coordinator struct {
	node    peer.Node
	terms   Terms
	greeter greeter

	members      []member    // Indexed by rank.
	arrivals     int         // How many ranks have been admitted, or told that the job failed to begin.
	begun        bool        // The job has begun: the table has been sent.
	poll         *statusPoll // The poll under way, if any.
	report       []byte      // The encoded failure report. A job has at most one.
	closers      []int       // The ranks that have begun to close, in that order.
	rankZeroGone bool        // Rank 0 has left or is lost.

	// late is set if a rank was lost or left before the job began. It ends the wait for the ranks yet to
	// arrive.
	late <-chan time.Time

	events  chan func()
	ctx     context.Context
	cancel  context.CancelFunc
	writers sync.WaitGroup
	tasks   sync.WaitGroup
	done    chan struct{}
}

// Terms say which job a Coordinator serves, and how.
type Terms struct {
	Size    int
	Run     string // See Target.Run.
	OneHost bool   // See Config.OneHost.
	Partial bool   // See cluster.Config.Partial.

	// ReleasePort has the coordinator stop listening when every rank has arrived, so that another program can
	// have the port.
	ReleasePort bool
}

// presence says whether a rank has yet to arrive, is connected, has left in order, or is lost.
type presence uint8

const (
	absent presence = iota
	present
	left
	lost
)

// A member is what the coordinator knows of one rank.
type member struct {
	presence presence
	entry    string        // The rank's line in the address table.
	hostID   string        // It is the same at the ranks that share a host.
	outbox   chan outgoing // Open only while the rank is present.
	latest   record        // The rank's status, from its answer to a poll or from when it closed.

	closing   bool
	suspicion suspicion
}

// offer queues a record for a rank that is present. It drops the record if limit records are queued already.
func (m *member) offer(r record, limit int) {
	if m.presence == present && len(m.outbox) < limit {
		m.outbox <- outgoing{bytes: r.encode()}
	}
}

// An outgoing is an encoded record in an outbox. If delivered is set, it gets a value once the rank has the
// record, or the connection has failed.
type outgoing struct {
	bytes     []byte
	delivered chan<- struct{}
}

// CoordinatorConfig adapts a rank's settings for the node that StartCoordinator takes.
func CoordinatorConfig(cfg weft.Config) weft.Config { return controlConfig(cfg, endTimeout) }

// StartCoordinator takes over a node that is listening. The coordinator ends when rank 0 leaves or is lost.
func StartCoordinator(p peer.Node, terms Terms) *Coordinator {
	co := &Coordinator{node: p, terms: terms, greeter: newGreeter(terms), members: make([]member, terms.Size)}
	co.events, co.done = make(chan func()), make(chan struct{})
	co.ctx, co.cancel = context.WithCancel(context.Background())
	co.tasks.Go(func() { peer.AcceptAll(co.ctx, p, &co.tasks, co.serve) })
	go co.run()
	return co
}

func (co *Coordinator) run() {
	defer close(co.done)
	for !co.rankZeroGone || co.poll != nil || co.late != nil && co.arrivals < len(co.members) {
		var timeout <-chan time.Time
		if co.poll != nil {
			timeout = co.poll.timeout
		}
		select {
		case event := <-co.events:
			event()
		case <-timeout:
			co.finishPoll()
		case <-co.late:
			co.late = nil
		}
	}
	if co.members[0].presence == left {
		sendToAll(co.members, outgoing{bytes: co.lastRecord().encode()})
	}
	co.cancel()
	for rank := range co.members {
		co.remove(rank, left)
	}
	written := make(chan struct{})
	co.tasks.Go(func() {
		co.writers.Wait()
		close(written)
	})
	select {
	case <-written:
	case <-time.After(endTimeout):
	}
	_ = co.node.Close() // A rank that misses its last records finds rank 0 lost.
	co.tasks.Wait()
}

// do runs event on the coordinator's goroutine, unless that has ended. Only other goroutines may call it.
func (co *Coordinator) do(event func()) {
	select {
	case co.events <- event:
	case <-co.ctx.Done():
	}
}

// Wait returns when the coordinator has ended. Rank 0 calls it after closing its control connection. If rank
// 0 was admitted, the coordinator ends by itself when it has read that connection to the end.
func (co *Coordinator) Wait() {
	co.do(func() { co.rankZeroGone = co.rankZeroGone || co.members[0].presence == absent })
	select {
	case <-co.done:
	case <-time.After(endTimeout): // Another process has been admitted as rank 0.
		co.do(func() { co.rankZeroGone = true })
		<-co.done
	}
}

// serve reads one control connection, on a goroutine of its own.
func (co *Coordinator) serve(c peer.Conn, identified func() bool) {
	_, _ = c.Write(co.greeter.banner(c).encode()) // The read meets any error.
	hello, err := readRecord(c, maxFromRank)
	if !identified() || err != nil || hello.Kind != kindHello {
		c.Abort()
		return
	}
	refusal := make(chan []byte, 1)
	co.do(func() { refusal <- co.admit(c, hello) })
	select {
	case report := <-refusal:
		if report != nil {
			peer.ReplyAndClose(c, report)
			co.do(func() { co.countRefused(hello.Rank) })
			return
		}
	case <-co.ctx.Done():
		return
	}
	for {
		r, err := readRecord(c, maxFromRank)
		if err != nil {
			c.Abort()
			co.do(func() { co.handleDisconnect(hello.Rank, err) })
			return
		}
		co.do(func() { co.handle(hello.Rank, r) })
		if r.Kind == kindLeave {
			c.Abort()
			return
		}
	}
}

// admit makes a rank a member of the job and returns nil, or returns the encoded failure report that refuses
// it.
func (co *Coordinator) admit(c peer.Conn, hello record) (refusal []byte) {
	rank := hello.Rank
	refuse := func(format string, args ...any) []byte {
		return record{Kind: kindReport, Ranks: []int{rank}, Why: fmt.Sprintf(format, args...)}.encode()
	}
	e, bad := parseEntry(hello.Entry)
	switch {
	case hello.Size != len(co.members) || rank < 0 || rank >= len(co.members):
		return refuse("this process is rank %d of %d, but rank 0's job has %d", rank, hello.Size, len(co.members))
	case bad != nil:
		return refuse("rank 0 refuses the address of rank %d: %v", rank, bad)
	case co.members[rank].presence == left && co.begun: // It has come for the next job, and will retry.
		c.Abort()
		return []byte{}
	case co.members[rank].presence != absent:
		return refuse("another process has joined as %s", co.name(rank))
	case co.begun:
		return refuse("the job has begun without rank %d", rank)
	case co.report != nil:
		return co.report
	}
	outbox := make(chan outgoing, outboxSize)
	e.ip = rezone(e.ip, peer.AddrPort(c.LocalAddr()).Addr())
	co.members[rank] = member{presence: present, entry: e.String(), hostID: hello.HostID, outbox: outbox}
	outbox <- outgoing{bytes: record{Kind: kindAdmitted}.encode()}
	co.writers.Go(func() { writeOutbox(co.ctx, c, outbox) })
	co.arrivals++
	if co.arrivals == len(co.members) {
		co.begin()
		if co.terms.ReleasePort {
			co.tasks.Go(co.node.StopListening)
		}
	}
	return nil
}

// countRefused counts a rank that came after the job had failed to begin, and has been told so.
func (co *Coordinator) countRefused(rank int) {
	if co.late != nil && rank >= 0 && rank < len(co.members) && co.members[rank].presence == absent {
		co.arrivals++
	}
}

// writeOutbox writes one control connection, on a goroutine of its own, so that a stopped rank delays no
// other. It ignores errors, because the connection's reader meets them too.
func writeOutbox(ctx context.Context, c peer.Conn, outbox <-chan outgoing) {
	for p := range outbox {
		_, _ = c.Write(p.bytes)
		if p.delivered != nil {
			_ = c.Flush(ctx)
			p.delivered <- struct{}{}
		}
	}
}

// sendToAll queues a record for those of the members that are present, and returns their number.
func sendToAll(members []member, p outgoing) (told int) {
	for i := range members {
		if members[i].presence == present {
			members[i].outbox <- p
			told++
		}
	}
	return told
}

// remove marks a rank that was present as having left or as lost.
func (co *Coordinator) remove(rank int, now presence) {
	if m := &co.members[rank]; m.presence == present {
		m.presence = now
		close(m.outbox)
	}
}

// begin starts the job with the ranks that are present, by sending them the address table.
func (co *Coordinator) begin() {
	co.begun = true
	co.sendLocalRanks()
	lines := make([]string, len(co.members))
	for rank, m := range co.members {
		if m.presence == present {
			lines[rank] = m.entry
		}
	}
	r := record{Kind: kindTable, Job: rand.Text(), Table: packTable(lines)}
	sendToAll(co.members, outgoing{bytes: r.encode()})
	if missing := co.ranks(func(m member) bool { return m.presence != present }); missing != nil {
		co.publish(record{Ranks: missing, Cause: causeLost, Why: "the job began without " + NameRanks(missing, co.host)})
	}
}

// sendLocalRanks numbers the ranks that are present on each host, in the order of their ranks.
func (co *Coordinator) sendLocalRanks() {
	hosts := map[string][]*member{}
	for rank := range co.members {
		if m := &co.members[rank]; m.presence == present {
			hosts[m.hostID] = append(hosts[m.hostID], m)
		}
	}
	for _, members := range hosts {
		for local, m := range members {
			m.outbox <- outgoing{bytes: record{Kind: kindLocal, Rank: local, Size: len(members)}.encode()}
		}
	}
}

func (co *Coordinator) handle(rank int, r record) {
	if co.members[rank].presence != present {
		return
	}
	r.Ranks = inJob(r.Ranks, len(co.members))
	switch r.Kind {
	case kindCallError:
		co.handleCallError(rank, r)
	case kindStatus:
		co.members[rank].latest = r
		co.answered(rank)
	case kindSuspect:
		for _, suspect := range r.Ranks[:min(len(r.Ranks), maxSuspects)] {
			co.suspect(rank, suspect)
		}
	case kindPong:
		co.clearSuspicion(rank)
	case kindReport: // The ranks have made their own report while the coordinator was stopped.
		co.publish(r)
	case kindClosing:
		co.markClosing(rank, r)
		co.clear(rank, rank)
	case kindLeave:
		co.markClosing(rank, r)
		co.remove(rank, left)
		co.clearSuspicion(rank)
		co.answered(rank)
		co.rankZeroGone = co.rankZeroGone || rank == 0
		if !co.begun {
			why := co.name(rank) + " has left before the job began"
			co.failJoin(record{Ranks: []int{rank}, Cause: causeLeft, Why: why})
		}
	}
}

// markClosing notes that a rank will enter no more collective calls than r says.
func (co *Coordinator) markClosing(rank int, r record) {
	m := &co.members[rank]
	if !m.closing {
		co.closers = append(co.closers, rank)
	}
	m.closing, m.latest = true, r
}

// handleDisconnect handles a control connection that has ended without a leave record.
func (co *Coordinator) handleDisconnect(rank int, err error) {
	if co.members[rank].presence != present {
		return
	}
	co.remove(rank, lost)
	co.rankZeroGone = co.rankZeroGone || rank == 0
	report := record{Ranks: []int{rank}, Cause: causeLost, Why: lossOf(co.name(rank), err)}
	if co.begun {
		co.handleLoss(rank, report)
	} else {
		co.failJoin(report)
	}
}

// failJoin fails a job that has not begun because one rank has gone, unless Config.Partial lets it do without.
func (co *Coordinator) failJoin(report record) {
	rank := report.Ranks[0]
	if co.report != nil || co.terms.Partial && rank != 0 {
		return
	}
	if rank != 0 {
		co.late = time.After(lateTimeout)
	}
	co.publish(report)
}

func (co *Coordinator) ranks(where func(member) bool) (ranks []int) {
	for rank, m := range co.members {
		if where(m) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (co *Coordinator) host(rank int) string {
	e, _ := parseEntry(co.members[rank].entry) // An absent rank has no entry, and so no host.
	return e.host
}

func (co *Coordinator) name(rank int) string { return NameRanks([]int{rank}, co.host) }
