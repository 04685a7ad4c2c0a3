package perftest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file takes a session as far as a finished handshake.

// connect opens the ports, makes the control connection and does the handshake. Without -R it opens the ports
// first, so that a server with a bad device fails before it waits for a client.
func (x *session) connect(ctx context.Context) error {
	// With -R the address picks the device, but openDevice gives the best error if there is none.
	d, err := openDevice(x.Device)
	if err != nil {
		return err
	}
	if x.CM {
		d.Close()
	} else if err := x.openPorts(d); err != nil {
		return err
	}
	var local netip.Addr
	if x.CMControl {
		err = x.connectByCM(ctx)
		local = netip.AddrFrom16(x.cmGID).Unmap()
	} else {
		local, err = x.connectByTCP(ctx)
	}
	if err == nil {
		err = x.refit()
	}
	if err != nil || x.CM {
		return err
	}
	return x.chooseGIDs(local)
}

// refit checks the settings against the device again, if they now follow the client's.
func (x *session) refit() error {
	if x.agreed.followed == nil {
		return nil
	}
	x.report.note("This end follows the client's settings: " + strings.Join(x.agreed.followed, "; ") + ".")
	x.printFlagNotes()
	return x.port.fit(x.Settings)
}

func (x *session) openPorts(d *ibverbs.Device) (err error) {
	x.port, err = openPort(d, x.DevicePort, x.Settings)
	if err == nil && x.DualPort {
		if x.secondPort, err = openPort(d, 2, x.Settings); err != nil {
			return fmt.Errorf("-O needs two ports of one device; with a device for each port, start a run on each: %w", err)
		}
	}
	if err != nil {
		return err
	}
	if _, err := x.counters.read(x.port); err != nil {
		return err
	}
	return x.chooseGIDs(netip.Addr{})
}

func (x *session) chooseGIDs(local netip.Addr) error {
	if x.DualPort {
		if err := x.secondPort.chooseGID(x.GIDIndex, local, false); err != nil {
			return err
		}
	}
	return x.port.chooseGID(x.GIDIndex, local, false)
}

// connectByTCP makes the control connection, does the handshake, and returns this end's address.
func (x *session) connectByTCP(ctx context.Context) (netip.Addr, error) {
	connect := x.acceptClient
	if x.client() {
		connect = x.dialServer
	}
	s, err := connect(ctx)
	if err != nil {
		return netip.Addr{}, err
	}
	return s.local(), nil
}

// connectByCM is connectByTCP for -R and -z. A server whose handshake with a client fails waits for the next.
func (x *session) connectByCM(ctx context.Context) (err error) {
	for own, waiting := *x.Settings, sync.OnceFunc(x.report.waiting); ; *x.Settings = own {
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
	if !x.CM {
		return nil
	}
	x.port, err = openPort(c.device, c.port, x.Settings)
	if err != nil {
		return err
	}
	return x.port.chooseGID(Unset, netip.AddrFrom16(c.gid).Unmap(), true)
}
