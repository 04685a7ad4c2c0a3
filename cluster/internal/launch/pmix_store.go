package launch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/sys/pmix"
)

const pmixKey = "weft.root"

const (
	// fenceWait is how long a rank waits for the fence before it goes on without it, to a get or to PMIx_Finalize.
	fenceWait = time.Second

	// The wait takes at most one part in fenceShare of the time that is left, since the rank has yet to reach rank 0.
	fenceShare = 8
)

// A fence is a *pmix.Fence, except in tests.
type fence interface {
	Result() (over bool, err error)
}

// pmixStore is the Store of a PMIx launcher. Rank 0 puts the value, and all ranks enter a fence that collects
// it, since a launcher need not pass values between hosts in any other way. A missing rank holds the fence up
// for ever, so the others also ask for the value meanwhile. Where that works they reach rank 0, which can name
// the missing rank or do without it.
type pmixStore struct {
	busy       chan struct{} // Full while a goroutine is in the library. It guards client.
	client     *pmix.Client  // Nil before Init has succeeded, and after Finalize.
	fence      fence         // Nil until Share has entered it.
	rank, size int
}

// call runs f on a goroutine that it leaves behind if the context ends, since a call into C
// cannot be interrupted. What f writes may be read only if call returns nil.
func (s *pmixStore) call(ctx context.Context, f func() error) error {
	select {
	case s.busy <- struct{}{}:
		done := make(chan error, 1)
		go func() {
			done <- f()
			<-s.busy
		}()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
		}
	case <-ctx.Done():
	}
	return fmt.Errorf("the launcher has not answered: %w", errs.Context(ctx))
}

func (s *pmixStore) Share(ctx context.Context, value []byte) ([]byte, error) {
	var err error
	if s.rank == 0 {
		err = s.put(ctx, slices.Clone(value))
	}
	if err == nil {
		err = s.enterFence(ctx)
	}
	if err == nil && s.rank != 0 {
		value, err = s.fetch(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("pmix: %w", err)
	}
	return value, nil
}

func (s *pmixStore) put(ctx context.Context, value []byte) error {
	if err := checkValue(value); err != nil {
		return err
	}
	return s.call(ctx, func() error { return s.client.Put(pmixKey, value) })
}

func (s *pmixStore) enterFence(ctx context.Context) error {
	var entered *pmix.Fence
	err := s.call(ctx, func() (err error) {
		entered, err = s.client.EnterFence()
		return err
	})
	if err == nil {
		s.fence = entered
	}
	return err
}

// awaitFence waits until the fence is over, within the limits of fenceWait and fenceShare.
func (s *pmixStore) awaitFence(ctx context.Context) {
	limit := fenceWait
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/fenceShare)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for range retry.Attempts(ctx, time.Millisecond, 10*time.Millisecond) {
		if over, _ := s.fence.Result(); over {
			return
		}
	}
}

// fetch asks for rank 0's value until the context ends, since a launcher may reply at once that there is none
// yet. No error is final while the fence is under way: the launcher may serve only what a fence has collected,
// or give up sooner than this rank.
func (s *pmixStore) fetch(ctx context.Context) ([]byte, error) {
	s.awaitFence(ctx)
	var refusal error // The launcher's latest answer, if that was not just that it has no value.
	for range retry.Attempts(ctx, 10*time.Millisecond, time.Second/2) {
		fenced, fenceErr := s.fence.Result()
		var value []byte
		err := s.call(ctx, func() (err error) {
			value, err = s.client.Get(0, pmixKey, maxValue)
			return err
		})
		switch {
		case err == nil:
			return value, nil
		case ctx.Err() != nil:
		case errors.Is(err, pmix.ErrNotFound):
			refusal = nil
		case !fenced:
			refusal = err
		case fenceErr != nil:
			return nil, fmt.Errorf("asking for rank 0's address: %w, after %w", err, fenceErr)
		default:
			return nil, fmt.Errorf("asking for rank 0's address: %w", err)
		}
	}
	if refusal != nil {
		const format = "not all %d ranks have arrived, and the launcher does not say which (%w): %w"
		return nil, fmt.Errorf(format, s.size, refusal, errs.Context(ctx))
	}
	return nil, &AbsentError{Ranks: []int{0}, Err: errs.Context(ctx)}
}

// Close does not finalize while a call is in the library, since that would free memory in use.
func (s *pmixStore) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if s.fence != nil {
		s.awaitFence(context.Background()) // A launcher may fail the fence for all if one rank leaves during it.
	}
	err := s.call(ctx, func() error {
		client := s.client
		s.client = nil
		if client == nil {
			return nil
		}
		return client.Finalize()
	})
	if err != nil {
		return fmt.Errorf("pmix: taking leave: %w", err)
	}
	return nil
}
