package perftest

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file has multicast (-g). An end that receives joins a group, and describes that to its peer in place of its QP.

var errNoSubnetJoin = errors.New("multicast (-g) is for RoCE here, since on InfiniBand it needs a join at the " +
	"subnet administrator; -c UD measures datagrams to one peer")

func (s *Settings) multicastContradiction() error {
	return firstBroken([]flagRule{
		{s.Multicast && s.Verb != Send, "multicast (-g) is for the send programs"},
		{s.Multicast && (s.Bidirectional || s.Pairs > 1 || s.CM), "multicast (-g) does not go with -b, -q, -O or -R"},
	})
}

// randomGroup returns a group that stays within a site, and that another run is unlikely to have.
func randomGroup(ipv4 bool) netip.Addr {
	if ipv4 {
		group := [4]byte{239, 192}
		_, _ = rand.Read(group[2:]) // It never fails.
		return netip.AddrFrom4(group)
	}
	group := [16]byte{0xff, 0x15}
	_, _ = rand.Read(group[12:])
	return netip.AddrFrom16(group)
}

// membership is a QP's part in a multicast group.
type membership struct {
	qp     ibverbs.QP
	group  netip.Addr
	socket int // It holds the interface's membership of the IP group, which switches learn of by IGMP or MLD.
}

// joinGroup has the QP receive from the group of -M, or else from a new one.
func (x *session) joinGroup() error {
	q, own := x.qps[0], netip.AddrFrom16(x.port.gid.Raw).Unmap()
	group := x.Group
	if !group.IsValid() {
		group = randomGroup(own.Is4())
	} else if group.Is4() != own.Is4() {
		return fmt.Errorf("the group (-M) is %v and the GID (-x) is %v; they must be of one family", group, own)
	}
	socket, err := joinIPGroup(group, x.port.gid.Interface)
	if err != nil {
		return fmt.Errorf("joining the multicast group %v (-g, -M) on the interface of %s: %w", group, x.port.Name, err)
	}
	if err := q.Attach(group.As16()); err != nil {
		_ = unix.Close(socket)
		return fmt.Errorf("%s cannot receive from the multicast group %v (-g, -M): %w", x.port.Name, group, err)
	}
	x.membership = &membership{q.QP, group, socket}
	q.mine.GID, q.mine.QP = group.As16(), ibverbs.MulticastQP
	return nil
}

// joinIPGroup returns a socket that keeps an interface in a group. The socket has no port, so it receives nothing.
func joinIPGroup(group netip.Addr, index uint32) (int, error) {
	family := unix.AF_INET6
	if group.Is4() {
		family = unix.AF_INET
	}
	socket, err := unix.Socket(family, unix.SOCK_DGRAM, 0)
	if err != nil {
		return 0, err
	}
	if group.Is4() {
		request := &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)}
		err = unix.SetsockoptIPMreqn(socket, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, request)
	} else {
		request := &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: index}
		err = unix.SetsockoptIPv6Mreq(socket, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, request)
	}
	if err != nil {
		_ = unix.Close(socket)
	}
	return socket, err
}

// leave ignores failures, which do not change the results.
func (m *membership) leave() {
	_ = m.qp.Detach(m.group.As16())
	_ = unix.Close(m.socket)
}

// checkPeersGroup looks at where a run with -g would send.
func (x *session) checkPeersGroup() error {
	switch q := x.qps[0]; {
	case !x.Multicast || !x.sends():
	case q.peer.QP != ibverbs.MulticastQP:
		return mismatch([]string{differs("multicast (-g)", "on", "off")})
	case q.peer.GID == q.mine.GID:
		return errors.New("both ends have the same group (-M), so each would take its own messages for answers; " +
			"give each end its own, or leave -M out")
	}
	return nil
}
