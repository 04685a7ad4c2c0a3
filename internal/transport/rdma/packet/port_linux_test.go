package packet

import (
	"slices"
	"testing"
)

func TestPortReportsAnArmedLinkOnce(t *testing.T) {
	e, woke := newEnds(t, 1, 1, false)[0], 0
	port := e.Join(5, func() { woke++ })
	e.Waker.Wake()
	if port.Awake() {
		t.Fatal("a link that is not armed is reported")
	}
	e.Arm(false)
	e.Waker.Wake()
	e.Waker.Wake()
	if woke != 1 || port.ArmAll() || !slices.Equal(port.Ready(nil), []int{5}) || !port.ArmAll() {
		t.Fatalf("the port has woken %d times, or has not reported the link once", woke)
	}
}

// The program may be polling the device for another link, and nobody for the port.
func TestReportWakesAPortWhoseDeviceIsAwake(t *testing.T) {
	e, woke := newEnds(t, 1, 1, false)[0], 0
	e.Join(5, func() { woke++ })
	e.Arm(false)
	e.device.event = true
	e.port.Drain()
	e.Waker.Wake()
	arms := e.device.arms
	e.port.ArmQuiet()
	if woke != 2 || e.device.arms != arms+1 || !e.port.Awake() {
		t.Fatalf("the port has woken %d times, and armed its device %d times", woke, e.device.arms-arms)
	}
}

func TestDetachEndsTheRegistrationsOfEveryBlock(t *testing.T) {
	port, _ := newPort(t)
	second := new(fakeDevice)
	a, err := port.Attach(second)
	if err != nil {
		t.Fatal(err)
	}
	for range 2 {
		b, err := port.Lease(0, a.Slot)
		if err != nil {
			t.Fatal(err)
		}
		defer b.Release()
	}
	before := second.registered
	a.Detach()
	if before != 2 || second.registered != 0 {
		t.Fatalf("%d registrations have become %d", before, second.registered)
	}
}
