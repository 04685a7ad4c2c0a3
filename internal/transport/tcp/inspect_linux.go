package tcp

import (
	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/transport"
)

// Inspect implements transport.Inspector.
func (l *link) Inspect() transport.PeerState {
	info, err := unix.GetsockoptTCPInfo(l.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	switch {
	case err != nil:
	case info.Unacked > 0 && info.Retransmits > 0, info.Probes > 1:
		return transport.Unacknowledged
	case info.Unacked > 0:
	case info.Notsent_bytes > 0 && info.Snd_wnd < info.Snd_mss:
		return transport.ZeroWindow
	case info.Notsent_bytes == 0:
		return transport.Acknowledged
	}
	return transport.PeerUnknown
}
