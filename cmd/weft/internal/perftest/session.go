package perftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys/cycles"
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

	credentials  *auth.Credentials // It is nil without a secret or TLS.
	turnedAway   auth.Notes
	printedNotes []string

	port       port
	secondPort port // With -O, it has the second half of the QPs.
	control    *control
	cm         *connManager // With -R, it connects the test's QPs.
	cmGID      [16]byte     // With -R or -z, the local GID of the control connection. With -R every QP must have it.
	agreed     agreement
	memory     memory
	groups     []*qpGroup
	qps        []*queuePair
	exchanges  []qpExchange
	membership *membership // With -g, it is set at an end that receives.
	inline     int         // Messages up to this size are sent inline.

	askedSize      int     // The size before it was fitted to the path.
	node           int     // The NUMA node that the process is bound to, or Unset.
	cyclesPerMicro float64 // It is set with -C.
	counters       portCounters
	floors         floors

	loopFailed bool // A measuring loop has failed, for which perftest has its own exit status.
}

// Run runs one end of a test, with Settings on which Resolve has been called, and returns the exit status. If
// ctx ends, it reports what it has measured, and returns ErrInterrupted.
func Run(ctx context.Context, s Settings, o Outputs) (status int, err error) {
	x := &session{Settings: &s, askedSize: s.Size, node: Unset}
	x.counters.names, x.floors = s.Counters, floors{Settings: &s, meantToMeasure: s.measures()}
	x.report, err = newReport(x, o)
	if err != nil {
		return 1, err
	}
	x.credentials, err = s.credentials()
	if err != nil {
		return 1, err
	}
	x.turnedAway.Print = x.report.note
	x.printFlagNotes()
	if err = x.open(ctx); err == nil {
		err = x.measure()
	}
	x.noteCounters()
	x.judgeSweep(err)
	err = errors.Join(err, x.report.end(err))
	if err == nil && s.Validate {
		x.reportValidation()
	}
	if err == nil {
		x.hold(ctx)
	}
	x.close()
	err = errors.Join(err, x.floors.err())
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

// printFlagNotes prints the remarks on the flags, but for those that it has printed before.
func (x *session) printFlagNotes() {
	for _, n := range x.notes {
		if !slices.Contains(x.printedNotes, n) {
			x.report.note(n)
		}
	}
	x.printedNotes = x.notes
}

func (x *session) open(ctx context.Context) (err error) {
	if x.onGPU() && x.Verb != Write {
		ibverbs.AllowGPUReceives()
		if err := ibverbs.CheckGPUReceives(); err != nil {
			return err
		}
	}
	if err := x.prepareHost(); err != nil {
		return err
	}
	if err := x.connect(ctx); err != nil {
		return err
	}
	if err := x.timeCycles(); err != nil {
		return err
	}
	x.noteLimits()
	x.bindToDevice()
	err = x.allocate()
	if err == nil && x.CM {
		err = x.createQueuePairsByCM()
	} else if err == nil {
		err = x.createQueuePairs()
	}
	if err == nil && x.Multicast && x.receives() {
		err = x.joinGroup()
	}
	if err == nil {
		err = x.counters.start(x.port)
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

// prepareHost does what needs no device and no peer, so that a server with a bad flag fails before it waits.
func (x *session) prepareHost() error {
	if err := x.bindAsGiven(); err != nil {
		return err
	}
	return x.memory.prepare(x.Settings)
}

// timeCycles finds the unit of -C. It follows the handshake, since a client's -D or -n decides whether -C applies.
func (x *session) timeCycles() error {
	if !x.Cycles {
		return nil
	}
	if x.cyclesPerMicro = cycles.Frequency() / 1e6; x.cyclesPerMicro == 0 {
		return errors.New("this processor's cycles (-C) cannot be read")
	}
	x.report.note(fmt.Sprintf("The times are in cycles (-C), of which %.2f make a microsecond.", x.cyclesPerMicro))
	return nil
}

// noteLimits prints a note on each setting that could not be used as it was given.
func (x *session) noteLimits() {
	mtu := mtuBytes(x.agreed.mtu)
	routed := x.FlowLabels != nil || x.HopLimit != 255
	for _, n := range [...]struct {
		due  bool
		text string
	}{
		{x.Service == ibverbs.UD && !x.All && x.Size == mtu && x.askedSize > mtu,
			fmt.Sprintf("A datagram holds one MTU, so the size is %d.", x.Size)},
		{x.MTU > mtu, fmt.Sprintf("The MTU (-m) is %d, the most that both ends take.", mtu)},
		{x.Reads > x.port.reads(x.Settings),
			fmt.Sprintf("The device has up to %d reads (-o) under way.", x.port.reads(x.Settings))},
		{x.CM && (x.Device != "" && x.Device != x.port.Name || x.DevicePort != 1 && x.DevicePort != x.port.number),
			fmt.Sprintf("With -R the address picks the port, not -d or -i. It is port %d of %s.", x.port.number, x.port.Name)},
		{x.CM && (x.GIDIndex != Unset || x.ServiceLevel != 0 || x.MTU != 0),
			"With -R the route sets the GID, the service level and the MTU, not -x, -S or -m."},
		{x.CM && (routed || x.PartitionIndex != 0 || x.PeerLID != 0),
			"With -R the route sets the path, not -L, --flow_label, --pkey_index or --dlid."},
		{!x.CM && routed && x.port.gid == nil, "-L and --flow_label have no effect without a GID (-x)."},
		{!x.CM && x.partition(&x.port) != x.PartitionIndex,
			fmt.Sprintf("The port has %d partition keys, so --pkey_index is 0.", x.port.Partitions)},
		{!x.CM && x.TrafficClass != 0 && x.port.gid == nil, "The traffic class (--tclass) has no effect without a GID (-x)."},
	} {
		if n.due {
			x.report.note(n.text)
		}
	}
}

// hold keeps the session's resources for the time of --wait_destroy.
func (x *session) hold(ctx context.Context) {
	if x.Hold == 0 {
		return
	}
	x.report.printLayout(fmt.Sprintf(" Waiting %d seconds before releasing resources...\n", x.Hold/time.Second))
	select {
	case <-time.After(x.Hold):
	case <-ctx.Done():
	}
}

// close frees the session's resources, in the order that libibverbs requires.
func (x *session) close() {
	if x.cm != nil {
		x.cm.close()
	}
	if x.membership != nil {
		x.membership.leave()
	}
	for i := 0; !x.CM && i < len(x.qps); i++ {
		x.qps[i].Close()
		if inbound := x.qps[i].inbound; inbound != nil {
			inbound.Close()
		}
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
