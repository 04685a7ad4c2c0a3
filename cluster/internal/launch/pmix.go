package launch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys/pmix"
)

const pmixKey = "weft.root"

// pmixBoard uses no fence. Rank 0 puts, and each other rank fetches that one value.
type pmixBoard struct {
	busy   chan struct{} // full while a goroutine is in the library; it covers client
	client *pmix.Client  // nil before Init has succeeded, and after Finalize
	rank   int
}

func fromPMIx(ctx context.Context) (Place, error) {
	b := &pmixBoard{busy: make(chan struct{}, 1)}
	var size, local int
	err := b.call(ctx, func() (err error) {
		b.client, err = pmix.Init()
		if err != nil {
			return err
		}
		b.rank = b.client.Rank()
		local, _ = b.client.LocalSize() // a launcher need not say
		size, err = b.client.Size()
		if err != nil {
			return err
		}
		return checkPlace(b.rank, size)
	})
	if err != nil {
		_ = b.Close() // the first error is the cause
		return Place{}, err
	}
	return Place{Rank: b.rank, Size: size, Board: b, OneHost: local == size}, nil
}

// call runs f on a goroutine that it leaves behind if the context ends, since a call into C
// cannot be interrupted. What f writes may be read only if call returns nil.
func (b *pmixBoard) call(ctx context.Context, f func() error) error {
	select {
	case b.busy <- struct{}{}:
		done := make(chan error, 1)
		go func() {
			done <- f()
			<-b.busy
		}()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
		}
	case <-ctx.Done():
	}
	return fmt.Errorf("the launcher has not answered: %w", ctx.Err())
}

func (b *pmixBoard) Share(ctx context.Context, value []byte) ([]byte, error) {
	var err error
	if b.rank == 0 {
		err = b.put(ctx, slices.Clone(value))
	} else {
		value, err = b.fetch(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("pmix: %w", err)
	}
	return value, nil
}

func (b *pmixBoard) put(ctx context.Context, value []byte) error {
	if err := checkValue(value); err != nil {
		return err
	}
	return b.call(ctx, func() error { return b.client.Put(pmixKey, value) })
}

// fetch asks until the context ends, since a launcher may say at once that there is no value.
func (b *pmixBoard) fetch(ctx context.Context) ([]byte, error) {
	for pause := 10 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, time.Second) {
		var value []byte
		err := b.call(ctx, func() (err error) {
			value, err = b.client.Get(0, pmixKey, maxValue)
			return err
		})
		if err == nil {
			return value, nil
		}
		if !errors.Is(err, pmix.ErrNotFound) && ctx.Err() == nil {
			return nil, fmt.Errorf("asking for rank 0's address: %w", err)
		}
		sleep(ctx, pause)
	}
	return nil, &AbsentError{Ranks: []int{0}, Err: ctx.Err()}
}

// Close does not finalize while a call is still in the library, whose memory that would free.
func (b *pmixBoard) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTime)
	defer cancel()
	err := b.call(ctx, func() error {
		client := b.client
		b.client = nil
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
