package ibverbs

import "fmt"

// Status is an enum ibv_wc_status, which says how a work request ended. Zero is success.
type Status int32

// These are the statuses that callers tell apart. String describes them.
const (
	TooLong      Status = 1  // IBV_WC_LOC_LEN_ERR
	Inconsistent Status = 2  // IBV_WC_LOC_QP_OP_ERR
	Invalid      Status = 9  // IBV_WC_REM_INV_REQ_ERR
	Unanswered   Status = 12 // IBV_WC_RETRY_EXC_ERR

	// AccessRefused is IBV_WC_REM_ACCESS_ERR. The peer's device has not carried out that work request in full,
	// nor any after it.
	AccessRefused Status = 10
)

func (s Status) String() string {
	switch s {
	case TooLong:
		return "a packet was longer than its buffer"
	case Inconsistent:
		return "the device found a request inconsistent"
	case 4:
		return "a request named memory that is not registered"
	case 5:
		return "the queue pair had failed, and its requests were dropped"
	case 7:
		return "the peer's device gave a response that makes no sense"
	case Invalid:
		return "the peer's device found a request invalid, as it does when the two MTUs differ"
	case AccessRefused:
		return "the peer's device refused access to its memory"
	case 11:
		return "the peer's device could not carry a request out"
	case Unanswered:
		return "the peer's device did not answer, through all retries: " +
			"a link is down, or there is no route between the two addresses"
	case 13:
		return "the peer had no receive posted, through all retries"
	case 19:
		return "the device had a fatal error"
	case 20:
		return "the peer's response did not come in time"
	}
	return fmt.Sprintf("a request failed with status %d", int32(s))
}

func (s Service) String() string {
	return map[Service]string{RC: "RC", UC: "UC", UD: "UD", SRD: "SRD", XRC: "XRC"}[s]
}

// EventKind is an enum ibv_event_type.
type EventKind int32

// The kinds that Weft acts on.
const (
	CQError       EventKind = 0
	QPFatal       EventKind = 1
	QPBadRequest  EventKind = 2
	QPAccessError EventKind = 3
	DeviceFatal   EventKind = 8
	PortUp        EventKind = 9
	PortDown      EventKind = 10
	SRQError      EventKind = 14
	LastReceive   EventKind = 16 // A QP in the error state will take no more work requests from its SRQ.
	GIDChange     EventKind = 18
)

const lidChange, partitionChange EventKind = 11, 12

// ChangesAddresses reports whether a device's ports or their addresses may be different after the event.
func (k EventKind) ChangesAddresses() bool {
	return k == DeviceFatal || k == PortUp || k == PortDown || k == lidChange || k == partitionChange || k == GIDChange
}

// Failure describes an event that makes its object unusable, and is empty for any other.
func (k EventKind) Failure() string {
	switch k {
	case CQError:
		return "its completion queue overflowed"
	case QPFatal:
		return "its queue pair had a fatal error"
	case QPBadRequest:
		return "the peer's device sent an invalid request"
	case QPAccessError:
		return "the peer's device asked for memory that it may not reach"
	case DeviceFatal:
		return "the device has failed or been removed"
	case PortDown:
		return "its port has gone down"
	case SRQError:
		return "its shared receive queue had a fatal error"
	default:
		return ""
	}
}

// Gigabits returns the port's approximate rate in Gbit/s, or 0 if the port does not report it.
func (p Port) Gigabits() int {
	lanes := map[uint8]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	each := map[uint8]int{1: 2, 2: 4, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100}
	return lanes[p.Width] * each[p.Speed]
}
