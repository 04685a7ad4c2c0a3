package weft

import (
	"cmp"
	"errors"
	"io"
	"log/slog"
	"runtime"
	"strings"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/owner"
	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/diag/eventlog"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// This file decides what goes to Config.Logger, and at which level. Its functions may run under any lock.

// A node logs at most this many events of a kind in a minute. Anyone who can reach a listener can cause a refusal.
const (
	peerEventsPerMinute = 100
	refusalsPerMinute   = 10
)

// logger returns the node's logger. The default is looked up each time, since a program may replace it.
func (n *Node) logger() *slog.Logger { return cmp.Or(n.config.Logger, slog.Default()) }

// logEvent logs something that has happened to the endpoint. The reason may have text of the peer's.
func (ep *Endpoint) logEvent(topic eventlog.Topic, level slog.Level, message, why string, attrs ...slog.Attr) {
	kind := eventlog.Kind{Topic: topic, Level: level, Message: "weft: " + message, PerMinute: peerEventsPerMinute}
	attrs = append(attrs, slog.String("peer", ep.String()), slog.String("why", wire.Printable(why)))
	ep.node.events.Add(ep.node.config.Logger, kind, attrs...)
}

// logDeparture logs the end of an endpoint, unless this side has brought it about.
func (ep *Endpoint) logDeparture(why error) {
	switch {
	case errors.Is(why, ErrPeerLost):
		ep.logEvent(eventlog.Departures, slog.LevelWarn, "a peer is lost", why.Error())
	case errors.Is(why, io.EOF):
		ep.logEvent(eventlog.Departures, slog.LevelDebug, "a peer has closed", why.Error())
	}
}

// logPath logs each better transport that a new endpoint could not use.
func (ep *Endpoint) logPath() {
	for _, t := range ep.path.PassedOver {
		if level, worth := ep.fallbackLevel(t); worth {
			ep.logEvent(eventlog.Fallbacks, level, "a better path was passed over", t.Reason, slog.String("path", t.Name))
		}
	}
}

// fallbackLevel says how much it matters that t was passed over, and reports false if it could not be otherwise.
func (ep *Endpoint) fallbackLevel(t Transport) (level slog.Level, worth bool) {
	isShm := t.Name == "shm"
	overUnix := ep.remote.Network() == unixsock.Network
	ruledOut := strings.Contains(t.Reason, notListed)
	// Any Linux host should have shared memory, so there its lack is a finding too.
	if !ep.node.uses(t.Name) && (!isShm || ruledOut || runtime.GOOS != "linux") {
		return 0, false
	}
	switch {
	case isShm && !overUnix && !tcp.WithinHost(ep.local, ep.remote), !isShm && overUnix:
		return slog.LevelDebug, true
	case ruledOut, !isShm && strings.HasPrefix(t.Reason, "on the peer, "):
		return slog.LevelInfo, true // The peer does not offer it.
	}
	return slog.LevelWarn, true
}

var fallbackMessages = [...]string{
	proto.NotStriped:  "a large transfer did not use the stripes",
	proto.NotZeroCopy: "a transfer was copied, and not left to the RDMA devices",
	proto.NotDirect:   "a GPU transfer was staged through host memory",
	proto.NoWindow:    "a staged GPU transfer could not use a window",
}

// watchFallbacks logs the slower ways that a new endpoint takes later on.
func (ep *Endpoint) watchFallbacks() {
	ep.conn.OnFallback = func(kind proto.Fallback, why error) {
		ep.logEvent(eventlog.Fallbacks, slog.LevelInfo, fallbackMessages[kind], why.Error())
	}
	link, ok := ep.conn.Link.(transport.MultiRail)
	if !ok {
		return
	}
	link.OnChange(func(rail transport.Rail) {
		switch {
		case rail.Reason == "":
			ep.logEvent(eventlog.Fallbacks, slog.LevelInfo, "an RDMA rail is back", "it has passed its test",
				slog.String("rail", rail.Name))
		case ep.conn.SendErr() == nil: // A peer that is closing takes its rails away.
			ep.logEvent(eventlog.Fallbacks, slog.LevelWarn, "an RDMA rail is lost", rail.Reason, slog.String("rail", rail.Name))
		}
	})
}

// logRefusal logs a caller that a listener has turned away.
func (n *Node) logRefusal(l *Listener, c refusedCaller) {
	level := slog.LevelWarn
	// A port scan, a health check or a client of another protocol is nothing to act on.
	if (c.reason == refusedProtocol || c.reason == refusedTimeout) && !errors.Is(c.err, auth.ErrVersion) {
		level = slog.LevelDebug
	}
	if errors.Is(c.err, owner.ErrNoSocket) { // Most likely the caller has hung up.
		level = slog.LevelDebug
	}
	message := "weft: a caller was refused (" + c.reason.String() + ")"
	kind := eventlog.Kind{Topic: eventlog.Refusals, Level: level, Message: message, PerMinute: refusalsPerMinute}
	n.events.Add(n.config.Logger, kind, slog.String("listener", l.Addr().String()),
		slog.String("peer", c.from.String()), slog.String("why", wire.Printable(c.err.Error())))
}
