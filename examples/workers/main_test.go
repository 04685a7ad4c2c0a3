package main

import (
	"os"
	"testing"
)

func TestMain(m *testing.M) {
	if os.Getenv(addressVariable) != "" {
		main()
		return
	}
	m.Run()
}

func Example() {
	main()
	// Output:
	// job 0: a738ea1c
	// job 1: 8b01e396
	// job 2: fc0ed71f
}
