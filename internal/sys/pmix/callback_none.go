//go:build !linux || !(amd64 || arm64) || noffi

package pmix

// fenceCallback is never used, since this build cannot open the library.
const fenceCallback = 0
