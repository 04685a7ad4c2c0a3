package perftest

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// connectQP connects q, which is QP i or its inbound QP, to its peer. For UD and SRD it also creates the
// address handle.
func (x *session) connectQP(i int, q *queuePair) (err error) {
	p, path := x.portOf(i), x.pathOf(i, q.peer)
	if path.Global && !x.CM {
		here, there := netip.AddrFrom16(q.mine.GID).Unmap(), netip.AddrFrom16(q.peer.GID).Unmap()
		if here.Is4() != there.Is4() {
			return fmt.Errorf("the GID is %v here and %v at the peer; -x or --ipv6 must pick two of one family",
				here, there)
		}
	}
	if x.connectionless() && (!x.CM || !x.client()) {
		q.ah, err = p.NewAH(path)
	}
	if err == nil && !x.CM {
		err = q.Connect(ibverbs.Route{
			Path: path, MTU: x.agreed.mtu, Number: q.peer.QP, SendPSN: q.mine.PSN, RecvPSN: q.peer.PSN,
			Partition: uint16(x.partition(p)), Timeout: uint8(x.QPTimeout), Retries: uint8(x.Retries),
			ReadsIn: uint8(q.mine.Reads), ReadsOut: uint8(min(int(cmp.Or(q.peer.Reads, 1)), p.Reads, 255)),
		})
	}
	if err != nil {
		return fmt.Errorf("%w; the peer's port, %s, may not be reachable from this one (-d, -i, -x)",
			err, q.peer.port(path.Global))
	}
	return nil
}

// pathOf returns the address vector by which QP i reaches its peer.
func (x *session) pathOf(i int, peer qpInfo) ibverbs.Path {
	p := x.portOf(i)
	path := ibverbs.Path{
		Port: uint8(p.number), LID: x.peerLID(peer), ServiceLevel: uint8(x.ServiceLevel), StaticRate: x.staticRate(),
	}
	if p.gid == nil {
		return path
	}
	path.Global, path.GID, path.GIDIndex = true, peer.GID, uint8(p.gid.Index)
	path.HopLimit, path.TrafficClass = uint8(x.HopLimit), uint8(x.TrafficClass)
	if n := len(x.FlowLabels); n > 0 {
		path.FlowLabel = x.FlowLabels[i%n]
	}
	return path
}

func (s *Settings) peerLID(peer qpInfo) uint16 { return cmp.Or(uint16(s.PeerLID), peer.LID) }

// partition returns the index of the partition key. As in perftest, one beyond the port's table counts as 0.
func (s *Settings) partition(p *port) int {
	if s.PartitionIndex >= int(p.Partitions) {
		return 0
	}
	return s.PartitionIndex
}
