package launch

import (
	"context"
	"errors"
	"testing"
)

func TestPMIxCallThatBlocksIsLeftBehindAndKeepsOthersOut(t *testing.T) {
	b, release := &pmixBoard{busy: make(chan struct{}, 1)}, make(chan struct{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	blocked := b.call(ctx, func() error {
		cancel()
		<-release
		return nil
	})
	next := b.call(ctx, func() error { return errors.New("two calls ran at once") })
	if !errors.Is(blocked, context.Canceled) || !errors.Is(next, context.Canceled) {
		t.Error(blocked, next)
	}
	close(release)
	if err := b.Close(); err != nil {
		t.Error(err)
	}
}
