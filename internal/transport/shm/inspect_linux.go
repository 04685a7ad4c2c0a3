package shm

import (
	"bytes"
	"cmp"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/transport"
)

// Inspect implements transport.Inspector. It cannot see into another PID namespace.
func (l *link) Inspect() transport.PeerState {
	peer, err := unix.GetsockoptUcred(l.socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil || peer.Pid == 0 {
		return transport.PeerUnknown
	}
	// The state follows the process's name, which may hold anything.
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(int(cmp.Or(l.peerPid, peer.Pid))) + "/stat")
	if rest := stat[bytes.LastIndexByte(stat, ')')+1:]; len(rest) > 1 && (rest[1] == 'T' || rest[1] == 't') {
		return transport.PeerStopped
	}
	return transport.PeerUnknown
}
