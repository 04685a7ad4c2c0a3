package tcp

import (
	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// Acknowledged implements transport.Orphanable.
func (l *link) Acknowledged() uint64 {
	info, err := unix.GetsockoptTCPInfo(l.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return info.Bytes_acked
}

// Delivered implements transport.Orphanable.
func (l *link) Delivered() bool {
	if l.overUnix {
		return true
	}
	unacknowledged, err := unix.IoctlGetInt(l.fd, unix.SIOCOUTQ)
	return err == nil && unacknowledged == 0
}

// maxDrain bounds the reads that empty a socket. A peer that has this much on its way is
// still writing, and would reset a plain socket too.
const maxDrain = 256

// Orphan implements transport.Orphanable. Linux resets a closed socket that has unread bytes, or
// that gets more. So this cuts every later segment down to its header, which still acknowledges
// what was sent, and drops the bytes that have come.
func (l *link) Orphan() bool {
	if l.overUnix {
		return false // A filter does nothing to a Unix stream.
	}
	// TCP keeps at least the header of a segment, whatever length a filter returns.
	headerOnly := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}
	filter := unix.SockFprog{Len: 1, Filter: &headerOnly}
	if unix.SetsockoptSockFprog(l.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter) != nil {
		return false
	}
	buf := getBuffer()[:bufferSize]
	defer putBuffer(buf)
	for range maxDrain {
		if n, _ := sys.Recv(l.fd, buf); n <= 0 {
			break
		}
	}
	return true
}
