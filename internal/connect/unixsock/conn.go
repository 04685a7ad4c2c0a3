package unixsock

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// redialPause is how long Dial waits when the listener's queue is full.
const redialPause = 10 * time.Millisecond

// Conn is a connection on which a descriptor can travel with the bytes of a handshake, whatever layers lie above.
// Only one goroutine may read and write it.
type Conn struct {
	*net.UnixConn
	local, remote addr

	outgoing  []byte // This control message goes with the next write.
	expecting bool   // Reads keep the descriptors that come, in received.
	received  []int
}

// Dial connects to the socket at an address or a path. As with TCP, it waits while the listener's queue is full.
func Dial(ctx context.Context, address string) (*Conn, error) {
	path, err := pathOf(address)
	if err != nil {
		return nil, err
	}
	for {
		conn, err := new(net.Dialer).DialContext(ctx, Network, path)
		if err == nil {
			to := addrOf(path)
			return &Conn{UnixConn: conn.(*net.UnixConn), local: "a caller of " + to, remote: to}, nil
		}
		if !errors.Is(err, syscall.EAGAIN) {
			return nil, err
		}
		time.Sleep(redialPause) // The next attempt fails if ctx has ended.
	}
}

// LocalAddr names this end. The dialler's end has no address of its own, so it is named after the listener's.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr names the other end, as LocalAddr does.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Pass runs send, and has a copy of file go with the first bytes that it writes. If the system refuses
// that, the bytes go alone.
func (c *Conn) Pass(file int, send func() error) error {
	c.outgoing = unix.UnixRights(file)
	defer func() { c.outgoing = nil }()
	return send()
}

func (c *Conn) Write(p []byte) (int, error) {
	sent := 0
	if c.outgoing != nil {
		sent, _, _ = c.WriteMsgUnix(p, c.outgoing, nil) // If the connection has failed, the next write says so.
		sent, c.outgoing = max(sent, 0), nil
		if sent == len(p) {
			return sent, nil
		}
	}
	n, err := c.UnixConn.Write(p[sent:])
	return sent + n, err
}

// Collect runs receive, and returns the descriptor that came with the bytes that it read, or -1 if none did.
// At any other time the kernel discards the descriptors that come.
func (c *Conn) Collect(receive func()) (file int) {
	c.expecting = true
	receive()
	files := c.received
	c.expecting, c.received = false, nil
	if len(files) == 0 {
		return -1
	}
	for _, extra := range files[1:] {
		sys.Close(extra)
	}
	return files[0]
}

func (c *Conn) Read(p []byte) (int, error) {
	if !c.expecting || len(c.received) > 0 || len(p) == 0 {
		return c.UnixConn.Read(p)
	}
	control := make([]byte, unix.CmsgSpace(4))
	n, size, _, _, err := c.ReadMsgUnix(p, control)
	messages, _ := unix.ParseSocketControlMessage(control[:size]) // A message that is cut short brings no descriptor.
	for _, m := range messages {
		files, _ := unix.ParseUnixRights(&m) // Nor does one of another kind.
		c.received = append(c.received, files...)
	}
	return max(n, 0), err
}

// Peer returns the user and the process at the other end, as the kernel recorded them when that connected or
// listened. The pid is 0 if this process cannot name it.
func (c *Conn) Peer() (uid, pid int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, 0, err
	}
	if closed := raw.Control(func(fd uintptr) { uid, pid, err = peerOf(int(fd)) }); closed != nil {
		return 0, 0, closed
	}
	return uid, pid, err
}
