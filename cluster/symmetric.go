package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
)

// Symmetric is a region of host memory that every rank has, of the same size. A rank and an
// offset name a place in it, and that may be the caller's own rank. Its methods are those of
// weft.Remote and weft.Region, and keep their promises. The first use of a rank connects to it.
// If a rank is lost or has closed, the error is a *RankError.
type Symmetric struct {
	job     *Job
	region  *weft.Region
	keys    []byte // a slot for each rank
	targets []atomic.Pointer[target]

	mu     sync.Mutex // guards setting a target
	closed atomic.Bool
}

// keySlot holds a key's length, which is 0 if the rank could not allocate, and then the key.
const keySlot = 1 + 64

type target struct {
	remote  *weft.Remote
	mapped  bool
	account *account
}

// Allocate is a collective call that returns a region of size zeroed bytes, which start on a page.
// If some rank cannot allocate its own, it fails on all of them, and the job goes on.
func (j *Job) Allocate(ctx context.Context, size int) (*Symmetric, error) {
	s := &Symmetric{job: j, keys: make([]byte, j.size*keySlot), targets: make([]atomic.Pointer[target], j.size)}
	var mine error
	var without []int
	err := j.collective(ctx, "allocate", callAllocate.of(size), func(steps steps) error {
		s.region, mine = j.own.port.node().Allocate(size, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		if mine == nil {
			slot := s.keys[j.rank*keySlot:][:keySlot]
			slot[0] = byte(copy(slot[1:], s.region.Key()))
		}
		err := steps.gather(weft.Bytes(s.keys))
		if err != nil {
			return err
		}
		for rank := range j.size {
			if len(s.key(rank)) == 0 {
				without = append(without, rank)
			}
		}
		if without != nil {
			return steps.meet() // No rank may exit on the error before all know its cause.
		}
		return nil
	})
	if without != nil {
		err = fmt.Errorf("cluster: allocate: %w", (&RankError{Ranks: without, text: fmt.Sprintf("%s could not allocate %d bytes", nameRanks(without, j.Host), size)}).with(mine))
	}
	if err == nil {
		return s, nil
	}
	if s.region != nil {
		_ = s.region.Close() // it is open
	}
	return nil, err
}

func (s *Symmetric) key(rank int) []byte {
	slot := s.keys[rank*keySlot:][:keySlot]
	return slot[1:min(1+int(slot[0]), keySlot)]
}

func (s *Symmetric) target(ctx context.Context, rank int) (*target, error) {
	if err := s.job.checkRank(rank); err != nil {
		return nil, err
	}
	if t := s.targets[rank].Load(); t != nil {
		return t, nil
	}
	if s.closed.Load() {
		return nil, net.ErrClosed
	}
	l, err := s.job.own.connect(ctx, rank, symmetricLane)
	if err != nil {
		return nil, s.job.explainDial(ctx, rank, err)
	}
	remote, err := l.endpoint().Attach(ctx, s.key(rank))
	if err != nil {
		return nil, s.explain(rank, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.targets[rank].Load()
	if t != nil || s.closed.Load() {
		_ = remote.Close()
		if t == nil {
			return nil, net.ErrClosed
		}
		return t, nil
	}
	t = &target{remote: remote, account: s.job.written.account(rank, l.endpoint())}
	t.mapped, _ = remote.Mapped()
	s.targets[rank].Store(t)
	return t, nil
}

// explain blames the rank for the errors that are its doing.
func (s *Symmetric) explain(rank int, err error) error {
	if errors.Is(err, weft.ErrPeerLost) || errors.Is(err, io.EOF) || errors.Is(err, weft.ErrKeyRefused) {
		return s.job.explain(rank, err)
	}
	return err
}

// done ends an operation that has come to err. One that wrote may still be on its way, unless
// the caller made it through a mapping, which it does not from GPU memory.
func (s *Symmetric) done(t *target, wrote bool, from weft.Buffer, err error) error {
	if wrote && (!t.mapped || mem.Buffer(from).OnDevice()) {
		t.account.writes.Add(1)
	}
	if err != nil {
		return s.explain(t.account.rank, err)
	}
	return nil
}

func failed(op string, err error) error {
	if err != nil {
		return fmt.Errorf("cluster: %s: %w", op, err)
	}
	return nil
}

// Bytes returns this rank's memory, which must not be touched after Close.
func (s *Symmetric) Bytes() []byte { return s.region.Bytes() }

// Put copies buf to a rank's region at offset, and returns when buf may be reused.
// See Job.Fence, Job.Flush and Job.Barrier for when it lands.
func (s *Symmetric) Put(ctx context.Context, rank, offset int, buf weft.Buffer) error {
	t, err := s.target(ctx, rank)
	if err == nil {
		err = s.done(t, true, buf, t.remote.Put(ctx, offset, buf))
	}
	return failed("put", err)
}

// PutSignal is Put, and then the signal at that rank: whoever sees that sees all of buf. For a word
// in another symmetric region, signal.In is what that one's Remote returns for the rank.
func (s *Symmetric) PutSignal(ctx context.Context, rank, offset int, buf weft.Buffer, signal weft.Signal) error {
	t, err := s.target(ctx, rank)
	if err == nil {
		err = s.done(t, true, buf, t.remote.PutSignal(ctx, offset, buf, signal))
	}
	return failed("put", err)
}

// Get fills buf from a rank's region at offset.
func (s *Symmetric) Get(ctx context.Context, rank, offset int, buf weft.Buffer) error {
	t, err := s.target(ctx, rank)
	if err == nil {
		err = s.done(t, false, buf, t.remote.Get(ctx, offset, buf))
	}
	return failed("get", err)
}

// Atomic performs a on a rank's word at offset, and completes as Put does.
func (s *Symmetric) Atomic(ctx context.Context, rank, offset int, a weft.Atomic) error {
	t, err := s.target(ctx, rank)
	if err == nil {
		err = s.done(t, true, weft.Buffer{}, t.remote.Atomic(ctx, offset, a))
	}
	return failed("atomic operation", err)
}

// FetchAtomic performs a on a rank's word at offset, and returns what that held before.
func (s *Symmetric) FetchAtomic(ctx context.Context, rank, offset int, a weft.Atomic) (old uint64, err error) {
	t, err := s.target(ctx, rank)
	if err == nil {
		old, err = t.remote.FetchAtomic(ctx, offset, a)
		err = s.done(t, err != nil, weft.Buffer{}, err)
	}
	return old, failed("atomic operation", err)
}

// Remote returns a rank's region, for batches and for operations that do not block. Job.Fence,
// Job.Flush and Job.Barrier cover it, and from now on each flush asks that rank. Symmetric.Close closes it.
func (s *Symmetric) Remote(ctx context.Context, rank int) (*weft.Remote, error) {
	t, err := s.target(ctx, rank)
	if err != nil {
		return nil, failed("remote", err)
	}
	t.account.open.Store(true)
	return t.remote, nil
}

// WaitUntil waits until this rank's word at offset meets the condition, whose From must be nil,
// and returns the word. If it would have to wait in a job that has failed, it fails too.
func (s *Symmetric) WaitUntil(ctx context.Context, offset int, c weft.Condition) (uint64, error) {
	if c.From != nil {
		return 0, errors.New("cluster: wait: the condition has a From, but no endpoint of the program's writes a symmetric region")
	}
	ln := s.job.line
	watched, stop := either(ctx, ln.health)
	defer stop()
	word, err := s.region.WaitUntil(watched, offset, c)
	if err != nil && ln.health.Err() != nil && watched.Err() != nil {
		err = ln.failure(ctx.Err())
	}
	return word, failed("wait", err)
}

// Close frees this rank's part, and waits for no other. So call Job.Barrier first if others
// may still use it.
func (s *Symmetric) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed.Store(true)
	for rank := range s.targets {
		if t := s.targets[rank].Load(); t != nil {
			_ = t.remote.Close() // it may have gone with its endpoint
		}
	}
	return failed("close region", s.region.Close())
}
