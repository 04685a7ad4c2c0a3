//go:build (amd64 || arm64) && !portable

package mem

// Pause tells the processor that the caller is spinning, and takes some tens of cycles.
func Pause()
