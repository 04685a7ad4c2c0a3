//go:build !linux || !(amd64 || arm64) || noffi

package interpose

// CloseOnExec has nothing to do, since this build opens no native library.
func CloseOnExec(...string) error { return nil }

// Getenv has nothing to do either.
func Getenv(...string) error { return nil }

// Show has nothing to do either.
func (*Variable) Show() (hide func()) { return func() {} }
