package sys

import "errors"

// MapHuge fails, since macOS reserves no huge pages.
func MapHuge(int) ([]byte, error) { return nil, errors.New("the kernel has no huge pages") }
