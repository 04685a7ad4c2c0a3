package sys

import "errors"

var errNoMemfd = errors.New("it needs Linux, for sealed memfd files")

// CreateShared fails, since macOS cannot seal a file.
func CreateShared(int, bool) (int, []byte, error) { return -1, nil, errNoMemfd }

// MapShared fails, as CreateShared does.
func MapShared(int, int, bool) ([]byte, error) { return nil, errNoMemfd }

// FreePages has no shared pages to free.
func FreePages([]byte) bool { return true }

// ClearPages has no shared pages to clear.
func ClearPages(int, []byte, int) {}
