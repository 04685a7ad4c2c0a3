package cuda

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Count returns how many GPUs Open can choose from, which is at least 1, and opens none. Without a working
// driver or without a GPU, the error matches errors.ErrUnsupported.
func Count() (int, error) {
	all, err := libcuda.List()
	if err == nil && len(all) == 0 {
		err = fmt.Errorf("the driver finds none: %w", errors.ErrUnsupported)
	}
	if err != nil {
		return 0, fmt.Errorf("cuda: count GPUs: %w", err)
	}
	return len(all), nil
}
