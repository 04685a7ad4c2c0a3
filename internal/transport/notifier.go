package transport

// Notifier is a Link within one process, which has no descriptor. It reports its work with a call instead.
type Notifier interface {
	// Notify has the link call woke when what the last Arm asked for has come. It is called once, before any
	// Arm. The call may come from any goroutine. It does not block, and does not use the link.
	Notify(woke func())
}
