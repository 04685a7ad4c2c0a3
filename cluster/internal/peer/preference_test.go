package peer

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

// gatewayNode reaches ranks at the host "gateway" in a millisecond, and another process at "stranger" at once.
// All other hosts are silent.
type gatewayNode struct{ Node }

func (gatewayNode) DialRank(ctx context.Context, address string) (Conn, error) {
	switch hostOf(address) {
	case "gateway":
		time.Sleep(time.Millisecond)
		return &caller{sent: bytes.NewReader([]byte{replyAccepted})}, nil
	case "stranger":
		return &caller{sent: bytes.NewReader([]byte{replyWrongPeer})}, nil
	}
	<-ctx.Done()
	return nil, ctx.Err()
}

// setWith returns the Set of rank 2, whose peers may be at any of the hosts.
func setWith(preference *Preference, hosts ...string) *Set {
	addresses := func(rank int) (all []string, _ error) {
		for _, host := range hosts {
			all = append(all, fmt.Sprint(host, ":", 7000+rank))
		}
		return all, nil
	}
	cfg := Config{Rank: 2, Size: 3, Name: strconv.Itoa, Addresses: addresses, Preference: preference}
	return NewSet(gatewayNode{}, cfg)
}

func TestOnlyTheFirstConnectionWaitsForSilentAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := new(Preference)
		for rank, want := range []time.Duration{2*headStart + time.Millisecond, time.Millisecond} {
			began := time.Now()
			_, err := setWith(shared, "a", "b", "gateway").Connect(t.Context(), rank, ForCollectives)
			if took := time.Since(began); err != nil || took != want {
				t.Errorf("rank %d took %v, want %v: %v", rank, took, want, err)
			}
		}
	})
}

func TestDeliverWaitsForNoSilentAddressAndPassesOverAStranger(t *testing.T) {
	for _, hosts := range [][]string{{"a", "b", "gateway"}, {"gateway", "stranger"}} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), headStart/2)
			defer cancel()
			if !setWith(new(Preference), hosts...).Deliver(ctx, 0, nil) {
				t.Errorf("the message is not delivered by %v", hosts)
			}
		})
	}
}
