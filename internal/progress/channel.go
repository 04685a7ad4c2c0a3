package progress

// This file serves goroutines that wait for operations on a channel. The Driver cannot see them sleep,
// so the channel's owner tells it.

// AddChannelWaiter counts a channel as a parked goroutine, so that the background poller works for it.
// A delta of -1 undoes that. It takes no lock.
func (d *Driver) AddChannelWaiter(delta int32) { d.parked.Add(delta) }

// HandOverToChannel leaves the links to the background poller, for a goroutine that may be about to sleep
// on a channel. The caller holds no lock.
func (d *Driver) HandOverToChannel() { d.handOverToSleep() }

// NoteChannelSend follows a send on such a channel. Go leaves the receiver waiting for the sender's P, and takes
// some 50 µs to move it to another, so the background poller gives way before it spins on. It takes no lock.
func (d *Driver) NoteChannelSend() { d.sleeper.sentOnChannel.Store(true) }

// takeChannelSend reports whether there has been a NoteChannelSend since its last call.
func (d *Driver) takeChannelSend() bool {
	sent := &d.sleeper.sentOnChannel
	return sent.Load() && sent.Swap(false)
}
