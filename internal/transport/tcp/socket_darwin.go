package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/transport"
)

// tune has the kernel give up on data that nobody acknowledges. If it cannot,
// its own longer timeout remains.
func tune(fd int, s transport.Setup) {
	seconds := int(silenceLimit(s.PeerTimeout) / time.Second)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, seconds)
}

// pulse has nothing to add to what tune sets.
type pulse struct{ limit time.Duration }

func (*pulse) check(int, time.Duration, uint32, bool) (again bool, err error) { return false, nil }
