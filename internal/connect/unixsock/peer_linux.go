package unixsock

import (
	"os"

	"golang.org/x/sys/unix"
)

func peerOf(socket int) (uid, pid int, err error) {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, 0, os.NewSyscallError("reading the peer's credentials", err)
	}
	return int(peer.Uid), int(peer.Pid), nil
}
