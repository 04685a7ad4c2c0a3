package launch

import (
	"context"
	"errors"
	"testing"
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
