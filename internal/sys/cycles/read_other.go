//go:build !amd64 && !arm64

package cycles

func read() uint64 { return 0 }
