package cluster

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// fixedStore is a launcher's store in which rank 0 has shared the given bytes.
type fixedStore []byte

func (b fixedStore) Share(context.Context, []byte) ([]byte, error) { return b, nil }
func (fixedStore) Close() error                                    { return nil }

// The text is read as each thing that tells a rank how to join. Nothing is dialled.
func FuzzSettings(f *testing.F) {
	const info = `{"address":"a.test:7","others":["10.0.0.1"],"run":"r","secret":"s"}`
	for _, seed := range []string{"1m30s", "lo", "127.0.0.0/8", "a.test:7", "a.test:\n7", "[::1]:0", info, "\x1b[2J"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		// No variable holds a NUL, and package time quotes a DEL as it is.
		t.Setenv("WEFT_JOIN_TIMEOUT", strings.NewReplacer("\x00", "", "\x7f", "").Replace(text))
		var c Config
		err := c.resolve()
		testtext.Printable(t, err)
		if err == nil && (c.Timeout < time.Millisecond || c.Timeout > 24*time.Hour) {
			t.Fatalf("the timeout %q is %v", text, c.Timeout)
		}
		ip, err := interfaceAddress(text)
		testtext.Printable(t, err)
		if ip.IsValid() != (err == nil) {
			t.Fatalf("the interface %q gives %v, %v", text, ip, err)
		}
		place, err := (&Config{Rendezvous: text, Rank: 1, Size: 2}).place(t.Context())
		testtext.Printable(t, err, place.Rendezvous)

		jn := joiner{place: launch.Place{Rank: 1, Size: 2, Store: fixedStore(text)}}
		targets, err := jn.findCoordinator(t.Context())
		testtext.Printable(t, err)
		for _, target := range targets {
			testtext.Printable(t, target.Address)
		}
		if (len(targets) > 0) != (err == nil) {
			t.Fatalf("the rendezvous information %q gives %q, %v", text, targets, err)
		}
	})
}
