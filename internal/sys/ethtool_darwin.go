package sys

import "errors"

// InterfaceStatistics needs Linux.
func InterfaceStatistics(string) (map[string]uint64, error) { return nil, errors.ErrUnsupported }
