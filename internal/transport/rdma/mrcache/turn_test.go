package mrcache

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft/internal/mem"
)

func TestReceiveDoesNotWaitForASendsRegistration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, buf, began := newCountingCache(t), mem.Bytes(mapping(t, QuickSize+1)), time.Now()
		defer Declare(buf).End()
		l.meanwhile = func() { time.Sleep(time.Second) }
		var users sync.WaitGroup
		users.Go(func() { l.use(buf) })
		synctest.Wait()
		l.hold(buf, Access{Write: true}).Release()
		users.Wait()
		if took := time.Since(began); took != time.Second {
			t.Errorf("took %v, %d registrations", took, l.made.Load())
		}
	})
}

func TestWaitersDoNotQueueAfterTheExtentEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, buf, began := newCountingCache(t), mem.Bytes(mapping(t, QuickSize+1)), time.Now()
		e := Declare(buf)
		l.meanwhile = func() { time.Sleep(time.Second) }
		var users sync.WaitGroup
		for range 8 {
			users.Go(func() { l.use(buf) })
		}
		synctest.Wait()
		e.End()
		users.Wait()
		if took := time.Since(began); took > 2*time.Second {
			t.Errorf("took %v, %d registrations", took, l.made.Load())
		}
	})
}
