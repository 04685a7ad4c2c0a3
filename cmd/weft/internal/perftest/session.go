package perftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// Outputs is where a run's results go.
type Outputs struct {
	Text, Notes io.Writer
	JSON, HTML  string // The paths of the result files. An empty one is not written.

	// These are recorded in the result files.
	Label, Version string
	Command        []string
}

// session is one end of a run.
type session struct {
	*Settings
	report *report

	credentials *auth.Credentials // It is nil without a secret or TLS.
	turnedAway  auth.Notes

	port    port
	control *control
	cm      *connManager // With -R, it connects the test's QPs.
	cmGID   [16]byte     // With -R, the local GID of the control connection, which every QP must have too.
	agreed  agreement
	memory  memory
	groups  []*qpGroup
	qps     []*queuePair
	inline  int // Messages up to this size are sent inline.

	loopFailed bool  // A measuring loop has failed, for which perftest has its own exit status.
	floorErr   error // The first miss of a floor (-w, -y).
}

// Run runs one end of a test, with Settings on which Resolve has been called, and returns the exit status. If
// ctx ends, it reports what it has measured, and returns ErrInterrupted.
func Run(ctx context.Context, s Settings, o Outputs) (status int, err error) {
	x := &session{Settings: &s}
	x.report, err = newReport(x, o)
	if err != nil {
		return 1, err
	}
	x.credentials, err = s.credentials()
	if err != nil {
		return 1, err
	}
	x.turnedAway.Print = x.report.note
	for _, n := range s.notes {
		x.report.note(n)
	}
	if err = x.open(ctx); err == nil {
		err = x.measure()
	}
	x.close()
	err = errors.Join(err, x.report.end(err), x.floorErr)
	switch {
	case err == nil:
		return 0, nil
	case errors.Is(err, ErrInterrupted):
		return 130, err
	// The other statuses are the ones that perftest exits with.
	case errors.Is(err, errNoDevice) && s.Fetches() && !s.Latency:
		return 7, err
	case x.loopFailed && (s.Verb == Send || s.Fetches() && s.Latency || s.Verb == Read && s.All):
		return 17, err
	}
	return 1, err
}

func (x *session) open(ctx context.Context) (err error) {
	if x.GPU != Unset && x.Verb != Write {
		ibverbs.AllowGPUReceives()
		if err := ibverbs.CheckGPUReceives(); err != nil {
			return err
		}
	}
	asked := *x.Settings
	if x.CM {
		err = x.connectByCM(ctx)
	} else {
		err = x.connectByTCP(ctx)
	}
	if err != nil {
		return err
	}
	x.noteLimits(&asked)
	err = x.allocate()
	if err == nil && x.CM {
		err = x.createQueuePairsByCM()
	} else if err == nil {
		err = x.createQueuePairs()
	}
	if err != nil {
		return err
	}
	x.report.banner()
	if err := x.connectQueuePairs(); err != nil {
		return err
	}
	x.report.addresses()
	return nil
}

// connectByTCP makes the control connection and does the handshake. It opens the device's port first, so that
// a server with a bad device fails before it waits for a client.
func (x *session) connectByTCP(ctx context.Context) error {
	d, err := openDevice(x.Device)
	if err != nil {
		return err
	}
	x.port, err = openPort(d, x.DevicePort, x.Settings)
	if err != nil {
		return err
	}
	if err := x.port.chooseGID(x.GIDIndex, netip.Addr{}, false); err != nil {
		return err
	}
	var s socket
	if x.client() {
		s, err = x.dialServer(ctx)
	} else {
		s, err = x.acceptClient(ctx)
	}
	if err != nil {
		return err
	}
	return x.port.chooseGID(x.GIDIndex, s.local(), false)
}

// openCMControl is connectByTCP for -R. A server whose handshake with a client fails waits for the next.
func (x *session) connectByCM(ctx context.Context) error {
	// The address picks the device. One is opened here only because openDevice gives the best error if there is none.
	d, err := openDevice(x.Device)
	if err != nil {
		return err
	}
	d.Close()
	for size, waiting := x.Size, sync.OnceFunc(x.report.waiting); ; x.Size = size {
		if err := x.openCMControl(ctx, waiting); err != nil {
			return err
		}
		x.agreed, err = x.handshake(x.control, x.Settings)
		if err == nil || x.client() || errors.Is(err, ErrInterrupted) {
			return err
		}
		x.turnedAway.TurnedAway("a client", err)
		x.control.close()
		x.control = nil
	}
}

func (x *session) openCMControl(ctx context.Context, waiting func()) error {
	c, err := openCMChannel(ctx, x.Settings, waiting)
	if err != nil {
		return err
	}
	x.control, x.cmGID = newControl(ctx, c, x.Settings), c.gid
	x.port, err = openPort(c.device, c.port, x.Settings)
	if err != nil {
		return err
	}
	return x.port.chooseGID(Unset, netip.AddrFrom16(c.gid).Unmap(), true)
}

// noteLimits prints a note on each setting that could not be used as it was given.
func (x *session) noteLimits(asked *Settings) {
	mtu := mtuBytes(x.agreed.mtu)
	for _, n := range [...]struct {
		due  bool
		text string
	}{
		{x.Size != asked.Size && !x.All, fmt.Sprintf("A datagram holds one MTU, so the size is %d.", x.Size)},
		{x.MTU > mtu, fmt.Sprintf("The MTU (-m) is %d, the most that both ends take.", mtu)},
		{x.Reads > x.port.reads(x.Settings),
			fmt.Sprintf("The device has up to %d reads (-o) under way.", x.port.reads(x.Settings))},
		{x.CM && (x.Device != "" && x.Device != x.port.Name || x.DevicePort != 1 && x.DevicePort != x.port.number),
			fmt.Sprintf("With -R the address picks the port, not -d or -i. It is port %d of %s.", x.port.number, x.port.Name)},
		{x.CM && (x.GIDIndex != Unset || x.ServiceLevel != 0 || x.MTU != 0),
			"With -R the route sets the GID, the service level and the MTU, not -x, -S or -m."},
		{!x.CM && x.TrafficClass != 0 && x.port.gid == nil, "The traffic class (--tclass) has no effect without a GID (-x)."},
	} {
		if n.due {
			x.report.note(n.text)
		}
	}
}

// close frees the session's resources, in the order that libibverbs requires.
func (x *session) close() {
	if x.cm != nil {
		x.cm.close()
	}
	for i := 0; !x.CM && i < len(x.qps); i++ {
		x.qps[i].Close()
	}
	for _, g := range x.groups {
		g.close()
	}
	x.memory.free()
	if x.control != nil {
		x.control.close()
	}
	if !x.CM && x.port.Device != nil {
		x.port.Close()
	}
}
