package ffi

import "os"

// Prefer sets an environment variable that a library reads, unless the user has set it.
func Prefer(name, value string) {
	if _, set := os.LookupEnv(name); !set {
		_ = os.Setenv(name, value) // This fails only for an invalid name.
	}
}
