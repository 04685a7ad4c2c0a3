package faults

import (
	"cmp"
	"encoding/json"
	"errors"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// peer is a second process and the survivor's side of its conversation.
type peer struct {
	*conversation
	s      *survivor
	path   path
	script script
	child  *testproc.Child
	scope  scope
}

// scope ends a child's cleanups early. Left to the test, a thousand would look like a leak.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// start returns a peer that listens, or is ready to dial. Its script may leave out the address.
func (s *survivor) start(on path, sc script) *peer {
	s.Helper()
	sc.PeerTimeout, sc.Encrypt, sc.Seed = s.peerTimeout, on.encrypted, s.rng.Uint64()
	if sc.Listens {
		sc.Address = cmp.Or(sc.Address, on.address+":0")
	} else {
		sc.Address = cmp.Or(sc.Address, on.reach(s.listener))
	}
	text, err := json.Marshal(sc)
	s.ok(err)
	p := &peer{s: s, path: on, script: sc, scope: scope{TB: s.T}}
	p.child = on.host.Start(&p.scope, testproc.Spec{Role: peerRole, Args: []string{string(text)}})
	p.script.Address = cmp.Or(p.child.Line(), sc.Address)
	return p
}

// reach returns the address at which a peer on this path finds a listener of the survivor's.
func (on path) reach(l *weft.Listener) string {
	_, port, _ := net.SplitHostPort(l.Addr().String()) // it has one
	return net.JoinHostPort(on.survivor, port)
}

// connect is start and then join.
func (s *survivor) connect(on path, sc script) *peer {
	s.Helper()
	p := s.start(on, sc)
	p.join()
	return p
}

func (p *peer) dial() (*weft.Endpoint, error) {
	ctx, cancel := patient()
	defer cancel()
	return p.s.Dial(ctx, p.script.Address)
}

// join connects, and begins a conversation.
func (p *peer) join() {
	s := p.s
	s.Helper()
	if p.script.Listens {
		ep, err := p.dial()
		s.ok(err)
		p.begin(ep)
	} else {
		p.child.Cue()
		p.begin(s.accept())
	}
	p.expect(saidConnected)
}

func (p *peer) begin(ep *weft.Endpoint) {
	p.s.Helper()
	if got := ep.Path(); got.Transport != p.path.transport || got.Encrypted != p.path.encrypted {
		p.s.Fatalf("the path is %v, not %s", got, p.path.name)
	}
	p.s.endpoints = append(p.s.endpoints, weak.Make(ep))
	m := p.script.trafficMode
	m.Seed = p.s.rng.Uint64()
	p.conversation = p.s.converse(ep, m)
}

func (p *peer) expect(line string) {
	p.s.Helper()
	if got := p.child.Line(); got != line {
		p.s.Fatalf("the peer over %s says %q, not %q", p.path.name, got, line)
	}
}

func (p *peer) report() (r report) {
	p.s.Helper()
	p.s.ok(json.Unmarshal([]byte(p.child.Line()), &r))
	return r
}

func (c *conversation) steps() [2][flows]uint64 {
	return [2][flows]uint64{counts(&c.sent), counts(&c.arrived)}
}

// hasPassed reports whether every flow has moved since steps returned mark. The
// peer's accesses do not count, since they need nothing of this side's program.
func (c *conversation) hasPassed(mark [2][flows]uint64) bool {
	now := c.steps()
	for f := range flows {
		if now[0][f] == mark[0][f] || now[1][f] == mark[1][f] && f != accessFlow && f != accessFlow+1 {
			return false
		}
	}
	return true
}

func (p *peer) unharmed() {
	p.s.Helper()
	if errs, _ := p.outcome(); len(errs) > 0 {
		p.s.Fatalf("a peer that should have come to no harm has:\n%v", errors.Join(errs...))
	}
}

// finish ends the conversation, requires that neither side has lost anything, and ends the process.
func (p *peer) finish() {
	p.s.Helper()
	p.stop()
	select {
	case <-p.broken:
	case <-p.done:
	case <-time.After(2 * testproc.Patience): // the conversation's own patience gives the better error
		p.s.stuck("the conversation with %v does not end", p.ep)
	}
	p.unharmed()
	if r := p.report(); r.Errors != "" {
		p.s.Fatalf("the peer over %s had errors:\n%s", p.path.name, r.Errors)
	}
	p.release()
	p.kill()
}

// kill kills the process, which must not have ended by itself. It returns the
// time of the signal, and the lines that have not been read.
func (p *peer) kill() (at time.Time, lines []string) {
	p.s.Helper()
	at = time.Now()
	p.child.Signal(syscall.SIGKILL)
	lines = p.child.Rest()
	if status := p.child.Wait(); status != -1 {
		p.s.Fatalf("the peer over %s ended by itself, with status %d", p.path.name, status)
	}
	for _, f := range slices.Backward(p.scope.cleanups) {
		f()
	}
	return at, lines
}

// ended requires that every operation of the conversation ends, with one of the
// allowed errors, and so does each kind that begins later. It returns the time of the last error.
func (p *peer) ended(allowed ...error) time.Time {
	p.s.Helper()
	p.s.await("every operation on "+p.ep.String()+" has ended", p.done)
	errs, at := p.outcome()
	if len(errs) == 0 {
		p.s.Fatalf("no operation on %v failed", p.ep)
	}
	if err := unexpected(errs, allowed...); err != nil {
		p.s.Fatalf("operations failed with errors other than %v:\n%v", allowed, err)
	}
	p.refusesAll(allowed...)
	return at
}

// refusesAll requires that an operation of each kind fails with an allowed error.
func (p *peer) refusesAll(allowed ...error) {
	p.s.Helper()
	ctx, cancel := patient()
	defer cancel()
	ep, buf := p.ep, weft.Bytes(make([]byte, 8))
	errs := []error{
		ep.Send(ctx, tagUnused, buf),
		second(ep.Recv(ctx, tagUnused, buf)),
		second(ep.Probe(ctx, weft.Match{Tag: tagUnused})),
		ep.Flush(ctx),
		ep.SendActive(ctx, activeID, nil, buf),
		second(ep.Call(ctx, activeID, nil, buf, buf)),
		second(ep.Conn().Write([]byte{0})),
	}
	for i, remote := range p.remotes {
		if remote != nil {
			errs = append(errs,
				second(ep.Attach(ctx, p.peer.Keys[i])),
				remote.Put(ctx, accessArea, buf),
				remote.Get(ctx, accessArea, buf),
				second(remote.FetchAtomic(ctx, counterWord, weft.Atomic{Op: weft.AtomicOr})))
		}
	}
	if i := slices.Index(errs, nil); i >= 0 {
		p.s.Fatalf("operation %d on %v succeeded after its end", i, ep)
	}
	if err := unexpected(errs, allowed...); err != nil {
		p.s.Fatalf("later operations failed with errors other than %v:\n%v", allowed, err)
	}
}

func second[T any](_ T, err error) error { return err }
