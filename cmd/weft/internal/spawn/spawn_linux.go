package spawn

import "syscall"

// childAttributes puts a child in a group of its own, which does not get the terminal's
// Ctrl+C, so that the parent can end the run cleanly. The signal ends a child that is
// stopped, and so cannot see its input end.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
