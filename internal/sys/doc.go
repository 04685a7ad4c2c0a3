// Package sys wraps the system calls that differ between platforms or sit on the fast path. The build tag
// "portable" selects on Linux the code that other systems get, so that it can be tested there. Of the
// packages below this one, headroom watches the process's limits, and the others bind native libraries.
package sys
