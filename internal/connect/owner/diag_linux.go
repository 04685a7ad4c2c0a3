package owner

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// sources are in order of preference. Sandboxes such as gVisor, and some kernels, have no sock_diag.
var sources = []func() (source, error){openDiag, openProc}

// socketID mirrors struct inet_diag_sockid. Its ports and addresses are in network order.
type socketID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                uint64
}

// diagRequest mirrors struct inet_diag_req_v2, after its netlink header.
type diagRequest struct {
	Header           unix.NlMsghdr
	Family, Protocol uint8
	_                [2]byte
	States           uint32
	ID               socketID
}

// diagReply mirrors struct inet_diag_msg.
type diagReply struct {
	Family uint8
	_      [3]byte
	ID     socketID
	_      [3]uint32
	UID    uint32
	Inode  uint32
}

// diag looks one socket up through sock_diag(7).
type diag struct {
	mu  sync.Mutex
	fd  int
	seq uint32
}

func openDiag() (source, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, os.NewSyscallError("sock_diag", err)
	}
	return &diag{fd: fd}, nil
}

func (d *diag) close() { sys.Close(d.fd) }

func (d *diag) uid(e ends) (uint32, error) {
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0)}
	if e.local.Addr().Is4() {
		request.Family = unix.AF_INET // This finds IPv6 sockets with mapped addresses too.
	}
	request.ID.Cookie = ^uint64(0) // It is INET_DIAG_NOCOOKIE.
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], e.local.Port())
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], e.remote.Port())
	copy(request.ID.Local[:], e.local.Addr().AsSlice())
	copy(request.ID.Remote[:], e.remote.Addr().AsSlice())

	reply, err := d.ask(request)
	switch {
	case errors.Is(err, unix.ENOENT):
		return 0, ErrNoSocket
	case err != nil:
		return 0, fmt.Errorf("sock_diag: %w", err)
	case reply.Inode == 0:
		return 0, ErrNoSocket // A closed socket lingers with no inode, and may claim to be root's.
	case reply.ends() != e:
		return 0, ErrNoSocket // The kernel falls back to a socket that listens at the local end.
	}
	return reply.UID, nil
}

// ask never waits, since the kernel has queued its answer when the request's call returns.
func (d *diag) ask(request diagRequest) (reply diagReply, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.seq++
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST, Seq: d.seq,
	}
	message, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return reply, err
	}
	err = unix.Sendto(d.fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	if err != nil {
		return reply, err
	}
	kind, body, err := d.receive()
	if err != nil {
		return reply, err
	}
	if kind == unix.NLMSG_ERROR {
		var failure unix.NlMsgerr
		_, err = binary.Decode(body, binary.NativeEndian, &failure)
		return reply, cmp.Or[error](err, unix.Errno(-failure.Error))
	}
	_, err = binary.Decode(body, binary.NativeEndian, &reply)
	return reply, err
}

// receive returns the kernel's answer to the latest request, and drops whatever is queued before it.
func (d *diag) receive() (kind uint16, body []byte, err error) {
	message := make([]byte, 1024)
	for {
		n, from, err := unix.Recvfrom(d.fd, message, 0)
		if err != nil {
			return 0, nil, err
		}
		var header unix.NlMsghdr
		size, err := binary.Decode(message[:n], binary.NativeEndian, &header)
		sender, _ := from.(*unix.SockaddrNetlink)
		if err == nil && sender != nil && sender.Pid == 0 && header.Seq == d.seq {
			return header.Type, message[size:n], nil
		}
	}
}

func (r diagReply) ends() ends {
	end := func(address [16]byte, port [2]byte) netip.AddrPort {
		a := netip.AddrFrom16(address)
		if r.Family == unix.AF_INET {
			a = netip.AddrFrom4([4]byte(address[:4]))
		}
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(port[:]))
	}
	return newEnds(end(r.ID.Local, r.ID.LocalPort), end(r.ID.Remote, r.ID.RemotePort))
}
