package mesh

import (
	"context"
	"errors"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
)

// cardNodes has a rank's nodes for a run that goes card by card. Each node may use one port, and has no TCP to fall
// back on. The job's own endpoint between two ranks only carries the address of each new connection.
type cardNodes struct {
	nodes     map[string]*weft.Node // These are by port.
	endpoints map[cardLink]*weft.Endpoint
}

// cardLink is a connection from one of this rank's ports.
type cardLink struct {
	port string
	peer peer
}

// invitation says where the follower listens, or why it does not. The leader answers with one that says if it has
// connected.
type invitation struct {
	Port    int    `json:"port,omitempty"`
	Failure string `json:"failure,omitempty"`
}

// cardNode returns the node for a port, and opens it at its first use.
func (w *worker) cardNode(port string) (node *weft.Node, err error) {
	if node = w.cards.nodes[port]; node != nil {
		return node, nil
	}
	cfg := NodeConfig()
	cfg.Secret, cfg.Rails, cfg.Devices = weft.Secret(w.plan.Secret), 1, []string{port}
	if entry, _ := entryFor(namedDevices(), port); strings.HasPrefix(entry, port+":") {
		cfg.Devices[0] = entry // It has a GID index.
	}
	cfg.Transports = slices.DeleteFunc(slices.Clone(rdmaTransports), w.inventory.rulesOut)
	if len(cfg.Transports) == 0 {
		return nil, errors.New("the rank's settings rule out RDMA")
	}
	if node, err = weft.Open(cfg); err == nil {
		w.cards.nodes[port] = node
	}
	return node, err
}

// connectCards makes a new connection between two ports, in place of any earlier one. x is on the job's endpoint.
func (x *exchange) connectCards(ctx context.Context, link cardLink, leads bool) (ep *weft.Endpoint, err error) {
	if old := x.cards.endpoints[link]; old != nil {
		old.Abort()
		delete(x.cards.endpoints, link)
	}
	if leads {
		ep, err = x.dialCard(ctx, link.port)
	} else {
		ep, err = x.acceptCard(ctx, link.port)
	}
	if err != nil {
		return nil, err
	}
	x.cards.endpoints[link] = ep
	return ep, nil
}

func (x *exchange) dialCard(ctx context.Context, port string) (ep *weft.Endpoint, err error) {
	at, err := x.hear(ctx)
	if err != nil {
		return nil, err
	}
	node, err := x.cardNode(port)
	if err == nil {
		host, _, _ := net.SplitHostPort(x.ep.RemoteAddr().String())
		ep, err = node.Dial(ctx, net.JoinHostPort(host, strconv.Itoa(at.Port)))
	}
	if errors.Is(err, errors.ErrUnsupported) {
		err = errors.New(noPathFrame.ReplaceAllString(err.Error(), ""))
	}
	return ep, x.tell(ctx, 0, err)
}

// noPathFrame matches all of the error for a dial that has found no path, except the reasons of the RDMA transports.
var noPathFrame = regexp.MustCompile(`^.*no path in common: [^(]*\(|(; )?\w+: [^;]*Config\.Transports(; )?|\)$`)

func (x *exchange) acceptCard(ctx context.Context, port string) (*weft.Endpoint, error) {
	var l *weft.Listener
	node, err := x.cardNode(port)
	if err == nil {
		host, _, _ := net.SplitHostPort(x.ep.LocalAddr().String())
		l, err = node.Listen(net.JoinHostPort(host, "0"))
	}
	if err != nil {
		return nil, x.tell(ctx, 0, err)
	}
	defer l.Close()
	if err := x.tell(ctx, l.Addr().(*net.TCPAddr).Port, nil); err != nil {
		return nil, err
	}
	if _, err := x.hear(ctx); err != nil {
		return nil, err
	}
	return l.Accept(ctx)
}

// tell sends an invitation. It returns the failure, if there is one, or else the error of the send.
func (x *exchange) tell(ctx context.Context, port int, failure error) error {
	if failure == nil {
		return jsonmsg.Send(ctx, x.ep, x.tag(tagData), invitation{Port: port})
	}
	_ = jsonmsg.Send(ctx, x.ep, x.tag(tagData), invitation{Failure: errorText(failure)}) // The step has failed already.
	return failure
}

func (x *exchange) hear(ctx context.Context) (invitation, error) {
	i, err := recvJSON[invitation](ctx, x.ep, x.tag(tagData))
	if err == nil && i.Failure != "" {
		err = errors.New(i.Failure)
	}
	return i, err
}

func (c *cardNodes) close() {
	for _, ep := range c.endpoints {
		ep.Abort()
	}
	for _, node := range c.nodes {
		_ = node.Close() // Nothing is left to deliver.
	}
	*c = cardNodes{map[string]*weft.Node{}, map[cardLink]*weft.Endpoint{}}
}
