// Package cloexec makes a native library open its descriptors with close-on-exec set.
//
// libfabric's providers open sockets and epoll sets without it, at any time and on threads of their own.
// To set the flag afterwards would race with exec, and could not tell their descriptors from the program's.
// So the library's own imports of socket, accept and the like are pointed at stubs that add the flag and
// jump to the C library. The program and its other libraries are left as they are.
package cloexec
