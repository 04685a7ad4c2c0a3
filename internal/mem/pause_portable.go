//go:build !(amd64 || arm64) || portable

package mem

// pauseLoops empty iterations take about as long as a pause instruction.
const pauseLoops = 40

// Pause waits for some tens of cycles.
func Pause() {
	for i := 0; i < pauseLoops; i++ { //nolint:revive,intrange // The loop is the delay.
	}
}
