//go:build !linux || !(amd64 || arm64) || noffi

package cloexec

// Enforce has nothing to do, since this build opens no native library.
func Enforce(...string) error { return nil }
