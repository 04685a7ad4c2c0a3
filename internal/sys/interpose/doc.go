// Package interpose points a native library's imports from the C library at stubs. The program and its other
// libraries are left as they are.
//
// [CloseOnExec] is for libfabric, whose providers open sockets and epoll sets without that flag, at any time and on
// threads of their own. To set it afterwards would race with exec, and could not tell their descriptors from the
// program's. So the stubs for socket, accept and the like add the flag and jump to the C library.
//
// A [Variable] is for a setting that a library takes only from the environment. To set it there would pass it on to
// child processes, and to the library's other users. So the stub for getenv gives it to one thread, during one call.
package interpose
