package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
)

// Symmetric is a region of host memory that every rank has, of the same size. A rank and an
// offset name a place in it, and that may be the caller's own rank. Its methods are those of
// weft.Remote and weft.Region, and keep their promises. The first use of a rank connects to it.
// If a rank is lost or has closed, the error is a *RankError.
type Symmetric struct {
	job     *Job
	region  *weft.Region
	keys    []byte // Every rank's key, in slots of keySlot bytes.
	targets []atomic.Pointer[target]

	mu     sync.Mutex // Held to set a target, and by Close.
	closed atomic.Bool
}

// keySlot is the size of a slot, which holds a key's length and then the key. The length is 0 if the rank
// could not allocate its region.
const keySlot = 1 + 64

// A target is one rank's region, once this rank has attached it.
type target struct {
	remote *weft.Remote
	mapped bool
	counts *peerWrites
}

// Allocate is a collective call that returns a region of size zeroed bytes, which start on a page.
// If some rank cannot allocate its own, it fails on all of them, and the job goes on.
func (j *Job) Allocate(ctx context.Context, size int) (*Symmetric, error) {
	s := &Symmetric{job: j, keys: make([]byte, j.size*keySlot), targets: make([]atomic.Pointer[target], j.size)}
	var allocErr error
	var without []int
	err := j.collective(ctx, "allocate", control.Allocate.WithSize(size), func(steps steps) error {
		s.region, allocErr = j.control.Internal.Node.Weft().Allocate(size, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		if allocErr == nil {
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
			return steps.barrier() // No rank may exit on the error before all know its cause.
		}
		return nil
	})
	if without != nil {
		text := fmt.Sprintf("%s could not allocate %d bytes", control.NameRanks(without, j.Host), size)
		blamed := &control.Error{Ranks: without, Text: text}
		err = failed("allocate", rankError(blamed.With(allocErr)))
	}
	if err == nil {
		return s, nil
	}
	if s.region != nil {
		_ = s.region.Close() // Closing an open region cannot fail.
	}
	return nil, err
}

func (s *Symmetric) key(rank int) []byte {
	slot := s.keys[rank*keySlot:][:keySlot]
	return slot[1:min(1+int(slot[0]), keySlot)]
}

// target returns a rank's region. At the first use, it connects to the rank and attaches the region.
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
	c, err := s.job.control.Internal.Connect(ctx, rank, peer.ForSymmetric)
	if err != nil {
		return nil, s.job.explainDial(ctx, rank, err)
	}
	remote, err := c.Weft().Attach(ctx, s.key(rank))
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
	t = &target{remote: remote, counts: s.job.written.forRank(rank, c.Weft())}
	t.mapped, _ = remote.Mapped()
	s.targets[rank].Store(t)
	return t, nil
}

// explain makes a *RankError of an error that the rank has caused, and returns any other unchanged.
func (s *Symmetric) explain(rank int, err error) error {
	if errors.Is(err, weft.ErrPeerLost) || errors.Is(err, io.EOF) || errors.Is(err, weft.ErrKeyRefused) {
		return s.job.explain(rank, err)
	}
	return err
}

// done finishes an operation that returned err. It counts a write for the next flush, unless the write has
// landed already because it went through a mapping. A write from GPU memory never does.
func (s *Symmetric) done(t *target, wrote bool, from weft.Buffer, err error) error {
	if wrote && (!t.mapped || mem.Buffer(from).OnDevice()) {
		t.counts.writes.Add(1)
	}
	if err != nil {
		return s.explain(t.counts.rank, err)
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
	t.counts.untracked.Store(true)
	return t.remote, nil
}

// WaitUntil waits until this rank's word at offset meets the condition, whose From must be nil,
// and returns the word. If it would have to wait in a job that has failed, it fails too.
func (s *Symmetric) WaitUntil(ctx context.Context, offset int, c weft.Condition) (uint64, error) {
	if c.From != nil {
		const why = "the condition has a From, but no endpoint of the program's writes a symmetric region"
		return 0, errors.New("cluster: wait: " + why)
	}
	ctl := s.job.control
	watched, stop := ctl.Watch(ctx)
	defer stop()
	word, err := s.region.WaitUntil(watched, offset, c)
	if err != nil && watched.Err() != nil {
		err = cmp.Or(rankError(ctl.Failure(errs.Context(ctx))), err)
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
			_ = t.remote.Close() // It may have been closed with its endpoint.
		}
	}
	return failed("close region", s.region.Close())
}
