package interpose

import "os"

// Variable is an environment variable that is not in the environment.
type Variable struct {
	name, value string
	text        []byte // This is the name and the value, each followed by a zero.
}

// NewVariable returns a Variable. The caller keeps it for good, since a library may keep the address of its value.
func NewVariable(name, value string) *Variable {
	return &Variable{name, value, []byte(name + "\x00" + value + "\x00")}
}

func (v *Variable) isInEnvironment() bool {
	_, set := os.LookupEnv(v.name)
	return set
}

// Value returns what a library sees during Show, which is the environment's value if that has one.
func (v *Variable) Value() string {
	if v.isInEnvironment() {
		return os.Getenv(v.name)
	}
	return v.value
}
