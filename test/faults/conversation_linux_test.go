package faults

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
)

const (
	tagIntroduction weft.Tag = (0x5eed0 + iota) << 32
	tagTally
	tagSettled
	tagOrdered
	tagAnyPeer
	tagUnused

	stepBits weft.Tag = 1<<32 - 1
)

const allRights = weft.CanRead | weft.CanWrite | weft.CanAtomic

// trafficMode says how one side sends and checks its traffic.
type trafficMode struct {
	Seed  uint64
	Pause time.Duration // How long a sender sleeps before each step.

	// Corrupted says that one side scribbles on the memory that the two share, so
	// that what arrives can be anything.
	Corrupted bool
}

// idle is a Pause that outlasts any test: every receive is posted, and nothing is sent.
const idle = time.Hour

// lightLoad is a Pause that leaves most of a small machine to others.
var lightLoad = map[bool]time.Duration{false: 5 * time.Millisecond, true: 25 * time.Millisecond}[sys.Race]

// conversation is every flow on one endpoint, in both directions at once. It goes
// on until the endpoint fails or either side calls stop. After stop the sides
// compare what was sent with what arrived, and close.
//
// Wrong data panics, whichever process finds it.
type conversation struct {
	trafficMode
	trafficNode *trafficNode
	ep          *weft.Endpoint

	// Each side has an allocated and a registered region.
	regions    [2]*weft.Region
	registered guarded
	remotes    [2]*weft.Remote
	peer       introduction

	sent, arrived [flows]atomic.Uint64 // The number of steps, for each flow.
	nextActive    uint64               // Only the handler uses it.
	lastAnyPeer   struct{ place, n uint64 }

	stopping, broken, done chan struct{}
	stop                   func()
	settled                atomic.Bool // It is set once the peer may close.

	mu        sync.Mutex
	tasks     sync.WaitGroup
	over      bool // It is set once no more tasks may begin.
	errs      []error
	lastError time.Time
}

type introduction struct {
	Seed uint64
	Keys [2][]byte
}

// converse begins a conversation. The caller releases it once it is done.
func (p *trafficNode) converse(ep *weft.Endpoint, m trafficMode) *conversation {
	c := &conversation{
		trafficMode: m, trafficNode: p, ep: ep,
		stopping: make(chan struct{}), broken: make(chan struct{}), done: make(chan struct{}),
	}
	c.stop = sync.OnceFunc(func() { close(c.stopping) })
	p.conversations.Store(ep, c)
	go func() {
		defer close(c.done)
		c.note(c.run())
		c.mu.Lock()
		c.over = true
		c.mu.Unlock()
		c.tasks.Wait()
	}()
	return c
}

func (c *conversation) run() error {
	if err := c.introduce(); err != nil {
		return err
	}
	var theirs [flows]uint64
	told := make(chan struct{})
	c.spawn(func() error {
		err := c.readUntil(tagTally, &theirs)
		if err == nil {
			c.stop()
			close(told)
		}
		return err
	})
	c.startReceivers()
	c.runSenders()
	if isClosed(c.broken) {
		return nil
	}
	if err := c.say(tagTally, counts(&c.sent)); err != nil {
		return err
	}
	if !eventually(func() bool { return isClosed(c.broken) || isClosed(told) && c.has(theirs) }) {
		return fmt.Errorf("traffic was lost: the peer sent %v steps, and %v arrived", theirs, counts(&c.arrived))
	}
	return c.settle()
}

func (c *conversation) introduce() (err error) {
	c.regions[0], err = c.trafficNode.Allocate(regionSize, allRights)
	if err != nil {
		return err
	}
	c.regions[1], err = c.trafficNode.Register(weft.Bytes(c.registered.lend(regionSize)), allRights)
	if err != nil {
		return err
	}
	if err := c.say(tagIntroduction, introduction{c.Seed, [2][]byte{c.regions[0].Key(), c.regions[1].Key()}}); err != nil {
		return err
	}
	if err := c.readUntil(tagIntroduction, &c.peer); err != nil {
		return err
	}
	for i, key := range c.peer.Keys {
		c.remotes[i], err = c.ep.Attach(background, key)
		if err != nil {
			return err
		}
	}
	if mapped, reason := c.remotes[0].Mapped(); !mapped && c.ep.Path().Transport == "shm" {
		return errors.New("an allocated region is not mapped: " + reason)
	}
	return nil
}

// has reports whether exactly these steps have arrived.
func (c *conversation) has(sent [flows]uint64) bool {
	for i, region := range c.regions {
		steps, _ := region.Atomic(counterWord, weft.Atomic{Op: weft.AtomicOr}) // the word is in range
		c.arrived[accessFlow+flow(i)].Store(steps)
	}
	return counts(&c.arrived) == sent
}

// settle closes the endpoint once both sides have all that was sent.
func (c *conversation) settle() error {
	if isClosed(c.broken) {
		return nil
	}
	c.settled.Store(true)
	if err := c.say(tagSettled, true); err != nil {
		return err
	}
	if err := c.readUntil(tagSettled, new(bool)); err != nil {
		return err
	}
	return c.ep.Close()
}

func (c *conversation) say(tag weft.Tag, v any) error {
	text, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return c.ep.Send(background, tag, weft.Bytes(text))
}

func (c *conversation) readUntil(tag weft.Tag, v any) error {
	text := make([]byte, 512)
	st, err := c.ep.Recv(background, tag, weft.Bytes(text))
	if err != nil {
		return err
	}
	return json.Unmarshal(text[:st.Len], v)
}

// spawn runs a task that the conversation waits for, unless that is over.
func (c *conversation) spawn(task func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.over {
		c.tasks.Go(func() {
			if err := task(); !c.settled.Load() {
				c.note(err)
			}
		})
	}
}

// note records the error of an operation, if it is one.
func (c *conversation) note(err error) {
	if err == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.errs, c.lastError = append(c.errs, err), time.Now()
	if len(c.errs) == 1 {
		close(c.broken)
	}
}

// outcome returns the errors so far, and the time of the last.
func (c *conversation) outcome() ([]error, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.errs), c.lastError
}

// require panics unless what arrived in step n of a flow is right.
func (c *conversation) require(right bool, f flow, n uint64, what string) {
	if !right && !c.Corrupted {
		panic(fmt.Sprintf("step %d of the %s from %v: %s", n, flowNames[f], c.ep, what))
	}
}

func (c *conversation) same(got, want []byte, f flow, n uint64) {
	if c.Corrupted {
		return // a forged signal can come while the bytes are still being written
	}
	c.require(len(got) == len(want), f, n, "the length is wrong")
	c.require(bytes.Equal(got, want), f, n, "the bytes are wrong")
}

// release frees what a conversation that is done holds.
func (c *conversation) release() {
	c.ep.Abort()
	c.trafficNode.conversations.Delete(c.ep)
	for _, region := range c.regions {
		if region != nil {
			_ = region.Close() // fails only if it is closed already
		}
	}
	if c.regions[1] != nil {
		c.registered.check()
	}
}

func counts(steps *[flows]atomic.Uint64) (n [flows]uint64) {
	for f := range steps {
		n[f] = steps[f].Load()
	}
	return n
}
