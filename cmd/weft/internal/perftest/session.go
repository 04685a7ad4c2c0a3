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
	JSON, HTML  string // the files, or empty

	// These go in the files.
	Label, Version string
	Command        []string
}

// session is one end of a run.
type session struct {
	*Settings
	report *report

	credentials *auth.Credentials // nil if there are none
	turnedAway  auth.Notes

	port       port
	control    *control
	manager    *manager // of the QPs, with -R
	managedGID [16]byte
	terms      terms
	memory     memory
	lanes      []*lane
	queues     []*queue
	inline     int

	looping bool  // a failure now is that of a measuring loop
	missed  error // the first floor that was
}

// Run is one end of a run, with Settings that have been resolved. When ctx ends it reports
// what it has measured, and returns ErrInterrupted. The status is the one to exit with.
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
	err = errors.Join(err, x.report.end(err), x.missed)
	switch {
	case err == nil:
		return 0, nil
	case errors.Is(err, ErrInterrupted):
		return 130, err
	// The rest are perftest's.
	case errors.Is(err, errNoDevice) && s.Fetches() && !s.Latency:
		return 7, err
	case x.looping && (s.Verb == Send || s.Fetches() && s.Latency || s.Verb == Read && s.All):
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
		err = x.meetByCM(ctx)
	} else {
		err = x.meet(ctx)
	}
	if err != nil {
		return err
	}
	x.noteLimits(&asked)
	err = x.equip()
	if err == nil && x.CM {
		err = x.makeManagedPairs()
	} else if err == nil {
		err = x.makePairs()
	}
	if err != nil {
		return err
	}
	x.report.banner()
	if err := x.introduce(); err != nil {
		return err
	}
	x.report.addresses()
	return nil
}

// meet opens the port, so that a server fails before it waits, and then greets the peer.
func (x *session) meet(ctx context.Context) error {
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
		s, err = x.call(ctx)
	} else {
		s, err = x.admit(ctx)
	}
	if err != nil {
		return err
	}
	return x.port.chooseGID(x.GIDIndex, s.local(), false)
}

func (x *session) meetByCM(ctx context.Context) error {
	d, err := openDevice(x.Device) // it says best why there is none
	if err != nil {
		return err
	}
	d.Close()
	for size, waiting := x.Size, sync.OnceFunc(x.report.waiting); ; x.Size = size {
		if err := x.connectByCM(ctx, waiting); err != nil {
			return err
		}
		x.terms, err = x.greet(x.control, x.Settings)
		if err == nil || x.client() || errors.Is(err, ErrInterrupted) {
			return err
		}
		x.turnedAway.TurnedAway("a client", err)
		x.control.close()
		x.control = nil
	}
}

func (x *session) connectByCM(ctx context.Context, waiting func()) error {
	c, err := connectCM(ctx, x.Settings, waiting)
	if err != nil {
		return err
	}
	x.control, x.managedGID = newControl(ctx, c, x.Settings), c.gid
	x.port, err = openPort(c.device, c.port, x.Settings)
	if err != nil {
		return err
	}
	return x.port.chooseGID(Unset, netip.AddrFrom16(c.gid).Unmap(), true)
}

// noteLimits says what is not as it was asked for.
func (x *session) noteLimits(asked *Settings) {
	mtu := mtuBytes(x.terms.mtu)
	for _, n := range [...]struct {
		due  bool
		text string
	}{
		{x.Size != asked.Size && !x.All, fmt.Sprintf("A datagram holds one MTU, so the size is %d.", x.Size)},
		{x.MTU > mtu, fmt.Sprintf("The MTU (-m) is %d, the most that both ends take.", mtu)},
		{x.Reads > x.port.reads(x.Settings), fmt.Sprintf("The device has up to %d reads (-o) under way.", x.port.reads(x.Settings))},
		{x.CM && (x.Device != "" && x.Device != x.port.Name || x.DevicePort != 1 && x.DevicePort != x.port.number),
			fmt.Sprintf("With -R the address picks the port, not -d or -i. It is port %d of %s.", x.port.number, x.port.Name)},
		{x.CM && (x.GIDIndex != Unset || x.ServiceLevel != 0 || x.MTU != 0), "With -R the route sets the GID, the service level and the MTU, not -x, -S or -m."},
		{!x.CM && x.TrafficClass != 0 && x.port.gid == nil, "The traffic class (--tclass) has no effect without a GID (-x)."},
	} {
		if n.due {
			x.report.note(n.text)
		}
	}
}

// close frees all, in the order that the library needs.
func (x *session) close() {
	if x.manager != nil {
		x.manager.close()
	}
	for i := 0; !x.CM && i < len(x.queues); i++ {
		x.queues[i].Close()
	}
	for _, l := range x.lanes {
		l.close()
	}
	x.memory.free()
	if x.control != nil {
		x.control.close()
	}
	if !x.CM && x.port.Device != nil {
		x.port.Close()
	}
}
