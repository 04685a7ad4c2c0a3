package tcp

import (
	"os"
	"strconv"
)

func Env(k string, d int) int {
	if v, err := strconv.Atoi(os.Getenv(k)); err == nil {
		return v
	}
	return d
}
