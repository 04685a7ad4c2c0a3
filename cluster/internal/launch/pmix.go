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

// pmixStore is the Store of a PMIx launcher. It needs no PMIx_Fence: rank 0 puts the value, and each other
// rank fetches that one value.
type pmixStore struct {
	busy   chan struct{} // Full while a goroutine is in the library. It guards client.
	client *pmix.Client  // Nil before Init has succeeded, and after Finalize.
	rank   int
}

func fromPMIx(ctx context.Context) (Place, error) {
	s := &pmixStore{busy: make(chan struct{}, 1)}
	var size, local int
	err := s.call(ctx, func() (err error) {
		s.client, err = pmix.Init()
		if err != nil {
			return err
		}
		s.rank = s.client.Rank()
		local, _ = s.client.LocalSize() // A launcher need not provide it.
		size, err = s.client.Size()
		if err != nil {
			return err
		}
		return checkPlace(s.rank, size)
	})
	if err != nil {
		_ = s.Close() // The first error is the one to return.
		return Place{}, err
	}
	return Place{Rank: s.rank, Size: size, Store: s, OneHost: local == size}, nil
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
	} else {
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

// fetch asks for rank 0's value until the context ends, since a launcher may reply at once that there is none
// yet.
func (s *pmixStore) fetch(ctx context.Context) ([]byte, error) {
	for range retry.Attempts(ctx, 10*time.Millisecond, time.Second) {
		var value []byte
		err := s.call(ctx, func() (err error) {
			value, err = s.client.Get(0, pmixKey, maxValue)
			return err
		})
		if err == nil {
			return value, nil
		}
		if !errors.Is(err, pmix.ErrNotFound) && ctx.Err() == nil {
			return nil, fmt.Errorf("asking for rank 0's address: %w", err)
		}
	}
	return nil, &AbsentError{Ranks: []int{0}, Err: errs.Context(ctx)}
}

// Close does not finalize while another call is still in the library, since that would free memory in use.
func (s *pmixStore) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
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
