package wire

import "time"

// Active messages travel in channels. A channel is the flow of messages to one handler. Each has its own credit, so
// that a slow handler holds up only its own messages.
const (
	// MaxHandlers is the number of handler ids. Each has the channel of that number.
	MaxHandlers = 1024

	// ReplyChannel carries replies.
	ReplyChannel = MaxHandlers

	// MaxHeader is the largest header of an active message.
	MaxHeader = 4 << 10

	// A channel starts with this credit. The bytes are those of its frames' payloads.
	ChannelMessages = 1024
	ChannelBytes    = 1 << 20
)

// The fields of an ActiveWord, from its lowest bit on.
const (
	channelBits = 11
	headerBits  = 13
	timeShift   = channelBits + headerBits
)

// ActiveWord packs A of an Active frame. A call's may have TimeLeft added.
func ActiveWord(channel, headerSize int) uint64 { return uint64(channel | headerSize<<channelBits) }

// TimeLeft returns the bits of an ActiveWord that say how far off a call's deadline is, in microseconds. A
// deadline that is over 12 days away does not fit, and is left out.
func TimeLeft(d time.Duration) uint64 {
	microseconds := uint64(max(d, 0)/time.Microsecond) + 1
	if microseconds >= 1<<(64-timeShift) {
		return 0
	}
	return microseconds << timeShift
}

// SplitActiveWord unpacks A of an Active frame. The time is 0 if there is no deadline.
func SplitActiveWord(w uint64) (channel, headerSize int, left time.Duration) {
	channel, headerSize = int(w%(1<<channelBits)), int(w>>channelBits%(1<<headerBits))
	return channel, headerSize, time.Duration(w>>timeShift) * time.Microsecond
}

// Stamp is the low bits of a Unix time, in StampUnits. The zero value means that there is none.
type Stamp uint32

const (
	// StampUnit is the resolution of a Stamp.
	StampUnit = time.Millisecond

	stampBits = 20

	// MaxCallNumber is the highest number of a call. The next is 1 again.
	MaxCallNumber = 1<<(64-stampBits) - 1
)

// StampOf returns the stamp of a Unix time.
func StampOf(unix time.Duration) Stamp { return max(Stamp(unix/StampUnit)%(1<<stampBits), 1) }

// Until returns the time from s to a Unix time. Stamps repeat after 17 minutes, so it takes the nearest meaning of s.
func (s Stamp) Until(unix time.Duration) time.Duration {
	const unused = 32 - stampBits
	return time.Duration(int32(StampOf(unix)-s)<<unused>>unused) * StampUnit
}

// CallWord packs B of an Active frame. Only a request has a stamp.
func CallWord(number uint64, sent Stamp) uint64 { return number | uint64(sent)<<(64-stampBits) }

// SplitCallWord is the inverse of CallWord.
func SplitCallWord(w uint64) (number uint64, sent Stamp) {
	return w & MaxCallNumber, Stamp(w >> (64 - stampBits))
}

// CallFailure is why a CallFailed frame answers a call.
type CallFailure uint8

// The failures. The handler has run only for the first two.
const (
	HandlerFailed CallFailure = iota // The handler gave an error, panicked, or returned without a reply.
	Expired                          // It did so after the call's deadline.
	TooLate                          // The call waited until too little of its time was left.
	TooManyCalls                     // The connection has MaxOpenCalls.
	ShuttingDown                     // The sender is draining or closing.

	// LastCallFailure is the highest.
	LastCallFailure = ShuttingDown
)

const (
	// MaxOpenCalls is the most calls that a side keeps unanswered for one connection.
	MaxOpenCalls = 1 << 18

	// MaxErrorText is the largest payload of a CallFailed frame.
	MaxErrorText = 4 << 10
)

// StreamWindow is the credit that a byte stream starts with.
const StreamWindow = 4 << 20

// Pair packs two numbers under 2^32, as B of ActiveCredit does.
func Pair(low, high int) uint64 { return uint64(low) | uint64(high)<<32 }

// SplitPair is the inverse of Pair.
func SplitPair(w uint64) (low, high int) { return int(uint32(w)), int(w >> 32) }
