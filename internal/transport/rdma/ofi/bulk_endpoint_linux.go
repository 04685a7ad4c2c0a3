package ofi

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

const (
	// bulkDepth bounds an endpoint's receives, and also its other requests. Sharing one bound could leave two
	// nodes with no room for the sends that each other's receives wait for.
	bulkDepth = 1024

	// A link that needs its buffers back waits settleTime for its requests to complete, and cancelTime for the
	// cancellation of receives. It then closes the endpoint, after waiting drainTime for the other links' requests.
	settleTime = 20 * time.Millisecond
	cancelTime = 2 * time.Millisecond
	drainTime  = 50 * time.Millisecond

	// idleTime is how long a session or an endpoint that is not used stays open.
	idleTime = 10 * time.Second
)

var errReplaced = errors.New("the endpoint for large transfers was closed, to take a buffer back from the provider")

var errNoIDs = errors.New("too many requests have failed on the endpoint for large transfers")

// bulkEndpoint is the endpoint on which a node's links post requests on the program's own memory.
type bulkEndpoint struct {
	domain   *bulkDomain
	own      *libfabric.Domain // It is nil unless the provider IsStateless.
	endpoint *libfabric.Endpoint
	name     []byte
	peers    peerTable
	byDevice libfabric.DeviceRMA

	closing   atomic.Bool // It takes no more requests.
	closeOnce sync.Once

	mu      sync.Mutex // It guards the rest, and the calls of the endpoint.
	closed  bool
	fault   error
	members map[*bulkRail]struct{}
	usedAt  time.Duration // The last member left at this time.
	polls   int

	requests    []request // They are indexed by their ids.
	free        []int     // The id of a request that has failed never comes back, since it may be reported again.
	outstanding int
	receives    int // This many of the outstanding requests are receives.
	completions []libfabric.Completion
}

// request is what must be remembered of a request until its link has collected it.
type request struct {
	rail   *bulkRail
	op     *operation
	opcode libfabric.Opcode
	size   int
	mr     *mrcache.Ref // This is a registration to release, or nil.
	bounce []byte       // This is a bounce buffer to return, or nil.
	into   []byte       // This is the destination of a read that goes through that buffer.

	received int
	err      error
}

// bulkRail is one session's use of a bulkEndpoint.
type bulkRail struct {
	mover    *mover
	index    int // This is the index of the link's rail on the same device.
	endpoint *bulkEndpoint
	peer     *peer

	pending               int       // The mover has yet to finish with this many requests.
	accesses, accessBytes int       // These count the reads and writes among them.
	collected, spare      []request // The first is the part of the second that it has yet to look at.

	hasNews atomic.Bool

	// The endpoint's lock guards these.
	outstanding int
	done        []request
}

func newBulkEndpoint(d *bulkDomain) (_ *bulkEndpoint, err error) {
	if err := checkHeadroom(); err != nil {
		return nil, err
	}
	var own *libfabric.Domain
	if d.offer.IsStateless() {
		if own, err = d.exposures.openDomain(d.offer); err != nil {
			return nil, err
		}
	}
	endpoint, err := cmp.Or(own, d.domain).NewEndpoint(2 * bulkDepth)
	if err != nil {
		if own != nil {
			d.exposures.closeDomain(own)
		}
		return nil, err
	}
	e := &bulkEndpoint{
		domain: d, own: own, endpoint: endpoint, name: endpoint.Name, byDevice: endpoint.DeviceRMA(),
		members: map[*bulkRail]struct{}{}, usedAt: sys.Now(), requests: make([]request, 2*bulkDepth),
	}
	e.peers.endpoint, e.peers.calls = endpoint, &e.mu
	e.peers.replace = func() {
		e.markForced() // The next session may begin at once, and must not join this endpoint.
		go e.close(nil)
	}
	for id := range e.requests {
		e.free = append(e.free, id)
	}
	return e, nil
}

// join returns a bulkRail on the endpoint, or nil if that is closing.
func (e *bulkEndpoint) join(m *mover, index int) *bulkRail {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing.Load() {
		return nil
	}
	r := &bulkRail{mover: m, index: index, endpoint: e}
	e.members[r] = struct{}{}
	return r
}

// leave undoes join. The rail has no outstanding request.
func (r *bulkRail) leave() {
	e := r.endpoint
	r.peer.release()
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.members, r)
	e.usedAt = sys.Now()
}

// post begins a request, and reports whether there was room.
func (r *bulkRail) post(record request, what *libfabric.Request) (taken bool, err error) {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	receives := 0
	if what.Opcode == libfabric.Recv {
		receives = 1
	}
	if e.closing.Load() || e.receives+receives > bulkDepth || e.outstanding+1-e.receives-receives > bulkDepth {
		return false, nil
	}
	if len(e.free) == 0 {
		e.fault = cmp.Or(e.fault, errNoIDs)
		e.notifyAll()
		return false, e.fault
	}
	id := e.free[len(e.free)-1]
	what.Peer = r.peer.address
	if taken, err = e.endpoint.Post(id, what); !taken {
		return false, err
	}
	record.rail, record.opcode, record.size = r, what.Opcode, what.Size
	e.requests[id], e.free = record, e.free[:len(e.free)-1]
	e.outstanding, e.receives, r.outstanding = e.outstanding+1, e.receives+receives, r.outstanding+1
	return true, nil
}

// tryPoll polls, unless another goroutine is using the endpoint.
func (e *bulkEndpoint) tryPoll() {
	if e.mu.TryLock() {
		e.poll()
		e.mu.Unlock()
	}
}

// poll hands the completions so far to their rails. The caller holds the lock.
func (e *bulkEndpoint) poll() {
	if e.closed || e.fault != nil {
		return
	}
	for more := true; more; {
		e.completions, more, e.fault = e.endpoint.Poll(e.completions[:0])
		for _, c := range e.completions {
			if c.ID >= 0 && e.requests[c.ID].rail != nil {
				e.complete(c)
			}
		}
	}
	e.polls++
	if e.polls%eventsEvery == 0 {
		_ = e.endpoint.ReadEvents() // A transfer that such an error has harmed fails or stalls.
	}
	if e.fault != nil {
		e.notifyAll()
	}
}

func (e *bulkEndpoint) complete(c libfabric.Completion) {
	record := e.requests[c.ID]
	e.requests[c.ID] = request{}
	if c.Err == nil {
		e.free = append(e.free, c.ID)
	}
	if record.opcode == libfabric.Recv {
		e.receives--
	}
	r := record.rail
	record.received, record.err = c.Size, c.Err
	e.outstanding, r.outstanding, r.done = e.outstanding-1, r.outstanding-1, append(r.done, record)
	r.notify()
}

func (r *bulkRail) notify() {
	r.hasNews.Store(true)
	r.mover.hasNews.Store(true)
	r.mover.waker.Wake()
}

func (e *bulkEndpoint) notifyAll() {
	for r := range e.members {
		r.notify()
	}
}

// collect returns the requests that have completed, which are valid until the next call. The error says that the
// endpoint is of no more use.
func (r *bulkRail) collect() ([]request, error) {
	e := r.endpoint
	clear(r.spare)
	e.mu.Lock()
	defer e.mu.Unlock()
	r.hasNews.Store(false)
	r.spare, r.done = r.done, r.spare[:0]
	if e.closed && e.fault == nil {
		return r.spare, errReplaced
	}
	return r.spare, e.fault
}

// await polls until a condition holds, which it tests under the lock, and reports whether that was by the deadline.
func (e *bulkEndpoint) await(deadline time.Duration, condition func() bool) bool {
	for {
		late := sys.Now() > deadline
		e.mu.Lock()
		e.poll()
		met := condition()
		e.mu.Unlock()
		if met || late {
			return met
		}
		time.Sleep(20 * time.Microsecond)
	}
}

// takeBack returns when the provider has let go of all the rail's requests, and needs no help from the peer for
// that. It waits until the deadline for them to complete. With peerIsDone, the peer will send nothing more.
func (r *bulkRail) takeBack(deadline time.Duration, peerIsDone bool) {
	e := r.endpoint
	settled := func() bool { return r.outstanding == 0 && e.fault == nil }
	if e.await(deadline, settled) {
		return
	}
	// Otherwise a cancelled receive's message could still come, and the provider would keep it for good.
	if peerIsDone {
		r.cancelReceives()
		if e.await(sys.Now()+cancelTime, settled) {
			return
		}
	}
	e.forceClose(r)
}

func (r *bulkRail) cancelReceives() {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for id := range e.requests {
		if record := &e.requests[id]; record.rail == r && record.opcode == libfabric.Recv && !e.closed {
			e.endpoint.Cancel(id)
		}
	}
}

// forceClose is close for an endpoint that may still be wanted.
func (e *bulkEndpoint) forceClose(stuck *bulkRail) {
	e.markForced()
	e.close(stuck)
}

func (e *bulkEndpoint) markForced() {
	if !e.closing.Swap(true) {
		e.domain.noteForcedClose()
	}
}

// close returns when the endpoint has closed, by this call or by another. The requests that are left complete with
// an error. It first waits a little for all but those of stuck, which may be nil, since a peer whose transfer is
// cut off may have to close its own endpoint.
func (e *bulkEndpoint) close(stuck *bulkRail) {
	e.closing.Store(true)
	e.closeOnce.Do(func() {
		e.await(sys.Now()+drainTime, func() bool {
			return e.outstanding == 0 || stuck != nil && e.outstanding == stuck.outstanding
		})
		e.peers.close()
		e.mu.Lock()
		e.closed = true
		e.mu.Unlock()
		e.endpoint.Close()
		if e.own != nil {
			e.domain.exposures.closeDomain(e.own)
		}
		e.failRequests()
		e.domain.forget(e)
	})
}

func (e *bulkEndpoint) failRequests() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id := range e.requests {
		if e.requests[id].rail != nil {
			e.complete(libfabric.Completion{ID: id, Err: errReplaced})
		}
	}
	e.notifyAll()
}

// retireIfUnused marks the endpoint as closing if it has had no member since that time, and reports whether it has.
// The caller must then close it.
func (e *bulkEndpoint) retireIfUnused(since time.Duration) (retired, unused bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	unused = len(e.members) == 0
	return unused && e.usedAt <= since && !e.closing.Swap(true), unused
}

func (e *bulkEndpoint) failed() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.fault != nil
}
