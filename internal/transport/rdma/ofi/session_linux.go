package ofi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

// Two movers work in a session, in which each knows the other's bulk endpoints. Either side begins one, with the next
// epoch, when it has a use for it. Either ends it after any trouble, and takes all its requests back.

// renewTime is how long a session that lacks some of the link's rails lasts, and how long a device on which a
// transfer has stalled is left out.
const renewTime = 16 * time.Second

// control is the state of one side's mover. Each message replaces the last.
type control struct {
	Epoch   uint32 `json:"epoch,omitempty"`
	Over    bool   `json:"over,omitempty"`    // The session has ended, and the sender has no request left in it.
	Failure string `json:"failure,omitempty"` // This is why the sender could not take part.

	Ends []bulkEnd `json:"ends,omitempty"` // It is empty until the sender's endpoints are open.
	Tags uint64    `json:"tags,omitempty"` // The tags of the sender's receives count from here.
	Idle bool      `json:"idle,omitempty"` // The sender has had no use for the session of late.

	// A side reads and writes the other's regions only after it has set Accesses, and the other Grants. Abandoned
	// counts its sessions that have ended with such a request cut off, which the other side's provider may go on with.
	Accesses  bool   `json:"accesses,omitempty"`
	Grants    bool   `json:"grants,omitempty"`
	Abandoned uint32 `json:"abandoned,omitempty"`

	// Pong repeats the other side's Ping, which shows that the sender runs. Registering excuses its slowness.
	Ping        uint32 `json:"ping,omitempty"`
	Pong        uint32 `json:"pong,omitempty"`
	Registering bool   `json:"registering,omitempty"`
}

// bulkEnd is one side of a bulkRail.
type bulkEnd struct {
	Rail         int    `json:"rail"`
	Address      []byte `json:"address"`
	DeviceReads  bool   `json:"device_reads,omitempty"`
	DeviceWrites bool   `json:"device_writes,omitempty"`
}

// negotiation is the part of a mover's set-up that outlasts a session.
type negotiation struct {
	epoch      uint32
	theirs     control
	controlDue bool
	abandoned  uint32
	opening    *opening
	wasIdle    bool // This side had no use for the last session when that ended.

	failure  error // This is why the last session could not begin, at failedAt.
	failedAt time.Duration
	ownFault bool // That failure was this side's.

	// The peer may have reads and writes under way on these endpoints, until it says that its session is over.
	granted []*bulkEndpoint
}

// session is the state of the current session. The zero value is none.
type session struct {
	live, up bool
	rails    []*bulkRail // It is empty until the endpoints are open.
	tags     uint64

	// These say that some endpoint on either side does such operations in software.
	emulatesReads, emulatesWrites bool

	wantsAccess, grants bool
	cutOff              bool // A read or a write has failed, and the peer's provider may go on with it.

	rounds    uint32 // This many OpRecvs have been started.
	receiving int    // Those that have not ended have this many bytes.

	outdated      bool // The next session may have more rails.
	used, idle    bool
	began, usedAt time.Duration
}

// inSoftware reports whether some endpoint on either side moves bytes only while it is polled.
func (s *session) inSoftware() bool { return s.emulatesReads || s.emulatesWrites }

func (s *session) railAt(index int) *bulkRail {
	for _, r := range s.rails {
		if r.index == index {
			return r
		}
	}
	return nil
}

// opening is the opening of a mover's endpoints, which happens with no lock.
type opening struct {
	done atomic.Bool
	err  error // This is the last failure.
}

func (m *mover) HasControl() bool { return m.controlDue }

func (m *mover) TakeControl() []byte {
	s := &m.session
	mine := control{
		Epoch: m.epoch, Over: !s.live, Tags: s.tags, Idle: s.idle,
		Accesses: s.wantsAccess, Grants: s.grants, Abandoned: m.abandoned,
		Ping: m.watch.ping, Pong: m.theirs.Ping, Registering: m.registering(),
	}
	if m.failure != nil && m.ownFault {
		mine.Failure = fmt.Sprintf("%.300s", m.failure)
	}
	for _, r := range s.rails {
		e := r.endpoint
		mine.Ends = append(mine.Ends, bulkEnd{r.index, e.name, e.byDevice.Reads, e.byDevice.Writes})
	}
	m.controlDue = false
	text, _ := json.Marshal(mine) // This type always marshals.
	return text
}

func parseControl(text []byte) (c control, err error) {
	badEnd := func(e bulkEnd) bool { return len(e.Address) == 0 || len(e.Address) > libfabric.MaxName }
	if json.Unmarshal(text, &c) != nil || len(c.Ends) > packet.MaxRails || slices.ContainsFunc(c.Ends, badEnd) {
		return control{}, errors.New("a malformed control message about large transfers")
	}
	return c, nil
}

var errEndedByPeer = errors.New("the peer ended its large transfers, as it does to cancel one")

func (m *mover) HandleControl(text []byte) error {
	theirs, err := parseControl(text)
	if err != nil {
		return err
	}
	before := m.theirs
	m.theirs = theirs
	m.controlDue = m.controlDue || theirs.Ping != before.Ping
	ahead := int32(theirs.Epoch - m.epoch)
	if ahead > 0 || ahead == 0 && theirs.Over {
		m.endSession(errEndedByPeer)
	}
	if theirs.Epoch != before.Epoch || theirs.Over {
		m.endGrant(theirs.Abandoned != before.Abandoned)
	}
	switch {
	case ahead > 0 && !theirs.Over:
		m.beginSession(theirs.Epoch)
	case ahead >= 0 && theirs.Over && theirs.Failure != "" && (!before.Over || theirs.Epoch != before.Epoch):
		m.epoch, m.failure, m.failedAt, m.ownFault = theirs.Epoch, wire.OnPeer(theirs.Failure), sys.Now(), false
	case ahead > 0:
		m.epoch = theirs.Epoch
	}
	m.continueSession()
	if !m.session.live && theirs.Over && m.wasIdle {
		m.closeUnused(sys.Now())
	}
	return nil
}

func (m *mover) beginSession(epoch uint32) {
	m.epoch, m.failure, m.controlDue = epoch, nil, true
	m.session = session{live: true, tags: randomTag(), began: sys.Now(), used: true}
	m.continueSession()
}

// usable lists the indexes of the devices that a new session may have.
func (m *mover) usable() (indexes []int) {
	for i, d := range m.devices {
		if d.hasRail && sys.Now() >= d.shunned {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// continueSession takes a session's set-up as far as it can go.
func (m *mover) continueSession() {
	s, theirs := &m.session, &m.theirs
	if s.live && len(s.rails) == 0 {
		m.failSession(m.joinEndpoints())
	}
	if len(s.rails) == 0 || theirs.Epoch != m.epoch || len(theirs.Ends) == 0 {
		return
	}
	if !s.up {
		m.failSession(m.connectRails())
	}
	if s.up && theirs.Accesses && !s.grants {
		m.grant()
	}
	if s.idle && theirs.Idle {
		m.endSession(errIdle)
	}
}

// failSession ends a session that cannot begin, and records why. It does nothing if why is nil.
func (m *mover) failSession(why error) {
	if why != nil {
		m.endSession(why)
		m.failure, m.failedAt, m.ownFault, m.controlDue = why, sys.Now(), true, true
		m.hasNews.Store(true) // Ready has a new answer.
	}
}

// joinEndpoints gives the session its rails, once the endpoints that can be opened have been.
func (m *mover) joinEndpoints() error {
	usable, last := m.usable(), m.opening
	switch {
	case m.refusal != nil:
		return m.refusal
	case last != nil && !last.done.Load():
		return nil
	case len(usable) == 0 && slices.ContainsFunc(m.devices, func(d moverDevice) bool { return d.hasRail }):
		return errStalled
	case len(usable) == 0:
		return errNoRail
	case last == nil && m.openEndpoints(usable):
		return nil
	}
	m.opening = nil
	for _, i := range usable {
		if e := m.devices[i].domain.current(); e != nil {
			if r := e.join(m, i); r != nil {
				m.session.rails = append(m.session.rails, r)
			}
		}
	}
	m.controlDue = true
	switch {
	case len(m.session.rails) > 0:
		return nil
	case last != nil && last.err != nil:
		return last.err
	}
	return errReplaced
}

// openEndpoints begins to open the endpoints that those devices lack, and reports whether they lack any.
func (m *mover) openEndpoints(indexes []int) bool {
	var domains []*bulkDomain
	for _, i := range indexes {
		if d := m.devices[i].domain; d.current() == nil {
			d.Retain()
			domains = append(domains, d)
		}
	}
	if len(domains) == 0 {
		return false
	}
	o := new(opening)
	m.opening = o
	m.registrar.Offload(func() {
		for _, d := range domains {
			o.err = cmp.Or(d.openEndpoint(), o.err)
			d.Release()
		}
		o.done.Store(true)
		m.hasNews.Store(true)
	})
	return true
}

var errOtherRails = errors.New("the two sides have no rail in common for large transfers")

// connectRails keeps the rails that the peer has too.
func (m *mover) connectRails() (err error) {
	s := &m.session
	for _, r := range slices.Clone(s.rails) {
		i := slices.IndexFunc(m.theirs.Ends, func(e bulkEnd) bool { return e.Rail == r.index })
		if i < 0 {
			r.leave()
			s.rails = slices.DeleteFunc(s.rails, func(other *bulkRail) bool { return other == r })
			continue
		}
		theirs := m.theirs.Ends[i]
		if r.peer, err = r.endpoint.peers.use(theirs.Address); err != nil {
			return err
		}
		s.emulatesReads = s.emulatesReads || !theirs.DeviceReads || !r.endpoint.byDevice.Reads
		s.emulatesWrites = s.emulatesWrites || !theirs.DeviceWrites || !r.endpoint.byDevice.Writes
	}
	if len(s.rails) == 0 {
		return errOtherRails
	}
	s.up = true
	m.hasNews.Store(true) // Ready has a new answer.
	return nil
}

// grant lets the peer read and write regions in this session.
func (m *mover) grant() {
	s := &m.session
	s.grants, m.controlDue = true, true
	m.granted = nil
	for _, r := range s.rails {
		m.granted = append(m.granted, r.endpoint)
	}
}

// stillServes reports whether this side's session is over, and the peer's may have a read or a write under way that
// needs this side's polls.
func (m *mover) stillServes() bool {
	isOpen := func(e *bulkEndpoint) bool { return !e.closing.Load() }
	return !m.session.up && !m.rmaNeedsDevice && slices.ContainsFunc(m.granted, isOpen)
}

// endGrant follows the end of the peer's session, or of the link. If the peer has abandoned a request, the rest of it
// must not land after what happens next.
func (m *mover) endGrant(abandoned bool) {
	for _, e := range m.granted {
		if abandoned {
			e.forceClose(nil)
		}
	}
	m.granted = nil
}

// endSession returns when no provider uses any operation's memory. The operations that are not done by then complete
// with an error.
func (m *mover) endSession(why error) {
	s := &m.session
	if !s.live {
		m.fault = nil
		return
	}
	m.setFault(why)
	why = m.fault
	deadline := sys.Now() + settleTime
	for _, r := range s.rails {
		if r.pending > 0 || r.endpoint.failed() {
			r.takeBack(deadline, m.theirs.Epoch != m.epoch || m.theirs.Over)
		}
	}
	m.collect(true)
	for _, op := range m.ops {
		if !op.over {
			op.err = cmp.Or(op.err, why)
			m.end(op)
		}
	}
	for _, r := range s.rails {
		if r.peer != nil && r.peer.outOfStep.Load() {
			r.endpoint.peers.replace() // Only a new endpoint can reach the peer again.
		}
		r.leave()
	}
	if s.cutOff {
		m.abandoned++
	}
	for i := range m.waiting {
		m.waiting[i] = nil
	}
	m.wasIdle = s.idle
	m.session, m.flushing, m.blockedOn, m.fault, m.controlDue = session{}, nil, nil, nil, true
	m.hasNews.Store(true) // Ready has a new answer.
}

var errIdle = errors.New("there has been no large transfer of late")

func (m *mover) noteUse() {
	s := &m.session
	s.used, s.idle, m.controlDue = true, false, m.controlDue || s.idle
}

// sweepSession ends a session that neither side has used for idleTime, and reports whether it needs more sweeps.
func (m *mover) sweepSession(now time.Duration) (again bool) {
	s := &m.session
	if !s.live || s.idle {
		return false
	}
	if s.used || m.hasOps() {
		s.used, s.usedAt = false, now
	}
	if s.up && now-s.began >= renewTime && len(s.rails) < len(m.usable()) {
		s.outdated = true
	}
	if now-s.usedAt >= idleTime {
		s.idle, m.controlDue = true, true
		m.continueSession()
	}
	return s.live && !s.idle
}
