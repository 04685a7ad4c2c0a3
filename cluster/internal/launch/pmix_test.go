package launch

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestPMIxCallThatBlocksIsLeftBehindAndKeepsOthersOut(t *testing.T) {
	s, release := &pmixStore{busy: make(chan struct{}, 1)}, make(chan struct{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	blocked := s.call(ctx, func() error {
		cancel()
		<-release
		return nil
	})
	next := s.call(ctx, func() error { return errors.New("two calls ran at once") })
	if !errors.Is(blocked, context.Canceled) || !errors.Is(next, context.Canceled) {
		t.Error(blocked, next)
	}
	close(release)
	if err := s.Close(); err != nil {
		t.Error(err)
	}
}

// timedFence is over at the given time.
type timedFence time.Time

func (f timedFence) Result() (bool, error) { return !time.Now().Before(time.Time(f)), nil }

func TestThePMIxFenceLeavesTimeToReachRankZero(t *testing.T) {
	for _, c := range []struct{ timeout, fence, want time.Duration }{
		{800 * time.Millisecond, time.Hour, 100 * time.Millisecond},
		{4 * time.Second, time.Hour, time.Second / 2},
		{time.Minute, time.Hour, time.Second},
		{time.Minute, time.Millisecond, time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
			defer cancel()
			began := time.Now()
			(&pmixStore{fence: timedFence(began.Add(c.fence))}).awaitFence(ctx)
			if got := time.Since(began); got != c.want {
				t.Errorf("with %v left and a fence of %v, it waited %v, want %v", c.timeout, c.fence, got, c.want)
			}
		})
	}
}
