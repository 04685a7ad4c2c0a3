package launch

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/cluster/internal/launch/pmi"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// The value is stored as text, in numbered pieces that the launcher's limit allows.
const (
	pieceKey = "weft-"
	textEnd  = "."
)

// These make up announceDelay.
const (
	minAnnounceDelay     = 500 * time.Millisecond
	announceDelayPerRank = 10 * time.Millisecond
	maxAnnounceDelay     = 30 * time.Second
)

var encoding = base64.RawURLEncoding // PMI has no way to quote "=" or a space.

// pmiStore is the Store of a PMI launcher, where a value becomes visible only after a barrier.
type pmiStore struct {
	client     *pmi.Client // Nil after Close.
	rank, size int
}

func (s *pmiStore) Share(ctx context.Context, value []byte) ([]byte, error) {
	var err error
	if s.rank == 0 {
		err = s.put(ctx, value)
	}
	if err == nil {
		err = s.barrier(ctx)
	}
	if err == nil && s.rank != 0 {
		value, err = s.get(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("pmi: %w", err)
	}
	return value, nil
}

func (s *pmiStore) put(ctx context.Context, value []byte) error {
	if err := checkValue(value); err != nil {
		return err
	}
	for i, text := 0, encoding.EncodeToString(value)+textEnd; text != ""; i++ {
		n := min(len(text), s.client.MaxValue())
		if err := s.client.Put(ctx, pieceKey+strconv.Itoa(i), text[:n]); err != nil {
			return err
		}
		text = text[n:]
	}
	return nil
}

func (s *pmiStore) get(ctx context.Context) ([]byte, error) {
	for i, text := 0, ""; len(text) <= encoding.EncodedLen(maxValue); i++ {
		piece, err := s.client.Get(ctx, pieceKey+strconv.Itoa(i))
		if err != nil {
			return nil, fmt.Errorf("asking for rank 0's address: %w", err)
		}
		if piece == "" {
			break
		}
		text += piece
		if whole, ok := strings.CutSuffix(text, textEnd); ok {
			if value, err := encoding.DecodeString(whole); err == nil {
				return value, checkValue(value)
			}
			break
		}
	}
	return nil, errors.New("the launcher gave rank 0's address in a damaged form")
}

// announceDelay is how long a rank waits at the barrier before it announces its arrival in the launcher's name
// service. That serves one request at a time, so the delay grows with the job, and a job whose ranks all arrive
// within it puts no load there. Most of the rank's time is left, so that others find it before they give up.
func (s *pmiStore) announceDelay(ctx context.Context) time.Duration {
	delay := min(minAnnounceDelay+time.Duration(s.size)*announceDelayPerRank, maxAnnounceDelay)
	if deadline, ok := ctx.Deadline(); ok {
		delay = min(delay, time.Until(deadline)/4)
	}
	return delay
}

// barrier waits for all ranks. If ctx ends first, it tries to name those that are missing.
func (s *pmiStore) barrier(ctx context.Context) error {
	if err := s.client.EnterBarrier(ctx); err != nil {
		return err
	}
	quiet, cancel := context.WithTimeout(ctx, s.announceDelay(ctx))
	defer cancel()
	err := s.client.AwaitBarrier(quiet)
	if err == nil || !errors.Is(err, quiet.Err()) {
		return err
	}
	endedEarly := ctx.Err() != nil // The ranks that have arrived may not have announced that yet.
	a := arrivals{s.client, s.rank, s.size}
	// Without a name service the barrier still works.
	if err := a.announce(ctx); err != nil && !errors.Is(err, pmi.ErrRefused) && ctx.Err() == nil {
		return err
	}
	err = s.client.AwaitBarrier(ctx)
	if err == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	if !endedEarly {
		if absent := a.findAbsent(ctx); len(absent) > 0 {
			return &AbsentError{Ranks: absent, Err: errs.Context(ctx)}
		}
	}
	return fmt.Errorf("not all %d ranks have arrived, and the launcher does not say which: %w", s.size, errs.Context(ctx))
}

func (s *pmiStore) Close() error {
	client := s.client
	s.client = nil
	if client == nil {
		return nil
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if err := client.Finalize(ctx); err != nil {
		return fmt.Errorf("pmi: %w", err)
	}
	return nil
}
