package spawn

import "syscall"

// childAttributes puts a child in a group of its own, which does not get the terminal's
// Ctrl+C, so that the parent can end the run cleanly.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }
