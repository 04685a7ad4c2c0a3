package perf

import (
	"errors"
	"time"
)

// ErrInterrupted means that a signal stopped the run, on either side.
var ErrInterrupted = errors.New("interrupted")

// EncryptedOption is listed among a result's options if its path is encrypted.
const EncryptedOption = "encrypted"

// Reading is how far one thread has come since its run began.
type Reading struct {
	Thread     int
	Iterations int64
	Elapsed    time.Duration
	Percentile float64 // This is the case's percentile of the time for a message, in microseconds.
}
