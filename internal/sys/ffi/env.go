package ffi

import "os"

// Prefer sets a variable that a library reads, unless the user has.
func Prefer(name, value string) {
	if _, set := os.LookupEnv(name); !set {
		_ = os.Setenv(name, value) // the callers' names are valid
	}
}
