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
)

// The value is stored as text, in numbered pieces that the launcher's limit allows.
const (
	pieceKey = "weft-"
	textEnd  = "."
)

// quietTime is how long a rank waits at the barrier before it signs the roll. A job whose
// ranks all come in that time costs the launcher's name service nothing.
const quietTime = 500 * time.Millisecond

var encoding = base64.RawURLEncoding // PMI has no way to quote "=" or a space

// pmiBoard passes the value through the job's own key-value store, which needs a barrier.
type pmiBoard struct {
	client     *pmi.Client // nil after Close
	rank, size int
}

func (b *pmiBoard) Share(ctx context.Context, value []byte) ([]byte, error) {
	var err error
	if b.rank == 0 {
		err = b.put(ctx, value)
	}
	if err == nil {
		err = b.barrier(ctx)
	}
	if err == nil && b.rank != 0 {
		value, err = b.get(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("pmi: %w", err)
	}
	return value, nil
}

func (b *pmiBoard) put(ctx context.Context, value []byte) error {
	if err := checkValue(value); err != nil {
		return err
	}
	for i, text := 0, encoding.EncodeToString(value)+textEnd; text != ""; i++ {
		n := min(len(text), b.client.MaxValue())
		if err := b.client.Put(ctx, pieceKey+strconv.Itoa(i), text[:n]); err != nil {
			return err
		}
		text = text[n:]
	}
	return nil
}

func (b *pmiBoard) get(ctx context.Context) ([]byte, error) {
	for i, text := 0, ""; len(text) <= encoding.EncodedLen(maxValue); i++ {
		piece, err := b.client.Get(ctx, pieceKey+strconv.Itoa(i))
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

func (b *pmiBoard) barrier(ctx context.Context) error {
	if err := b.client.EnterBarrier(ctx); err != nil {
		return err
	}
	quiet, cancel := context.WithTimeout(ctx, quietTime)
	defer cancel()
	err := b.client.AwaitBarrier(quiet)
	if err == nil || !errors.Is(err, quiet.Err()) {
		return err
	}
	r := roll{b.client, b.rank, b.size}
	// Without a name service the barrier still works.
	if err := r.sign(ctx); err != nil && !errors.Is(err, pmi.ErrRefused) && ctx.Err() == nil {
		return err
	}
	err = b.client.AwaitBarrier(ctx)
	if err == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	if absent := r.call(ctx); len(absent) > 0 {
		return &AbsentError{Ranks: absent, Err: ctx.Err()}
	}
	return fmt.Errorf("not all %d ranks have arrived, and the launcher does not say which: %w", b.size, ctx.Err())
}

func (b *pmiBoard) Close() error {
	client := b.client
	b.client = nil
	if client == nil {
		return nil
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), leaveTime)
	defer cancel()
	if err := client.Finalize(ctx); err != nil {
		return fmt.Errorf("pmi: %w", err)
	}
	return nil
}
