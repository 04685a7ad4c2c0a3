package proto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
)

// giveBackRun cancels receives of GPU and host memory at random, and posts others in their place.
type giveBackRun struct {
	*gpuRun
	receiver        *Conn
	messages        [][]byte // No two have the same length.
	sends, receives []*gpuJob
}

func (r *giveBackRun) send() {
	size := []int{900, 40 << 10, 64<<10 + 1, 90 << 10, slotRoom - 100}[r.random.IntN(5)] + len(r.messages)
	message := gpuNoise[1+r.random.IntN(slotRoom-1):][:size]
	job, buf := r.job(0, message)
	r.ok(job.conn.Send(&job.Op, []Kind{Send, Send, SendSync}[r.random.IntN(3)], 1, buf))
	r.messages = append(r.messages, message)
	r.sends = append(r.sends, job)
}

func (r *giveBackRun) post() {
	job, buf := r.job(1, make([]byte, slotRoom))
	job.holds = func() bool {
		for _, message := range r.messages {
			if bytes.Equal(job.bytes[:job.Len], message) {
				return true
			}
		}
		return false
	}
	r.ok(r.receiver.engine.recv(&job.Op, r.receiver, 1, 0, buf))
	r.receives = append(r.receives, job)
	r.observe()
}

// cancel takes one of the latest receives, unless a node would wait for that to keep the order.
func (r *giveBackRun) cancel() {
	job := r.receives[len(r.receives)-1-r.random.IntN(min(len(r.receives), 3))]
	if job.Pending() && (job.message == nil || !r.receiver.receiver.harmedByGiveBack(job.message)) {
		r.receiver.engine.cancel(&job.Op, context.Canceled)
		r.receiver.pumpSoon()
		r.observe()
	}
}

// missing counts the messages that no receive has taken or waits for.
func (r *giveBackRun) missing() int {
	n := len(r.messages)
	for _, job := range r.receives {
		if job.Pending() || job.Err == nil {
			n--
		}
	}
	return n
}

func (r *giveBackRun) check(t *testing.T) {
	next := 0
	for _, job := range r.receives {
		switch {
		case !job.Done():
			t.Fatalf("a receive is stuck in state %d", job.state)
		case job.Err == nil && job.Len != len(r.messages[next]):
			t.Fatalf("a message of %d bytes came in place of message %d", job.Len, next)
		case job.Err == nil:
			next++
		case !errors.Is(job.Err, context.Canceled):
			t.Fatal(job.Err)
		}
	}
	for _, job := range r.sends {
		if !job.Done() || job.Err != nil {
			t.Fatalf("a send is in state %d, with the error %v", job.state, job.Err)
		}
	}
}

func TestCancelledReceivesOfGPUMemoryLoseNothing(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+uint64(*seeds)/3+1; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := &giveBackRun{gpuRun: newGPURun(t, seed)}
			r.disturbed = true
			r.receiver = r.conns[1]
			c, e := r.receiver, r.receiver.engine
			reserve := []int64{0, 100 << 10, MaxReserved}[r.random.IntN(3)]
			e.Reserve.Store(reserve)
			for range 6 {
				r.send()
			}
			r.post()
			for range 300 {
				switch choice := r.random.IntN(10); {
				case choice == 0 && r.missing() > 0:
					r.post()
				case choice == 1:
					r.cancel()
				default:
					r.advance()
				}
			}
			for r.missing() > 0 {
				r.post()
			}
			c.pumpSoon()
			r.settle()
			r.check(t)
			if e.Reserve.Load() != reserve || !c.receiver.arriving.Empty() || c.Transfers != 0 ||
				c.matcher.stored != 0 || c.receiver.matched != 0 {
				t.Fatal("the receiver has not got all of its memory and counts back")
			}
		})
	}
}
