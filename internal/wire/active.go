package wire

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

// StreamWindow is the credit that a byte stream starts with.
const StreamWindow = 4 << 20

// Pair packs two numbers under 2^32, as A of Active and B of ActiveCredit do.
func Pair(low, high int) uint64 { return uint64(low) | uint64(high)<<32 }

// SplitPair is the inverse of Pair.
func SplitPair(w uint64) (low, high int) { return int(uint32(w)), int(w >> 32) }
